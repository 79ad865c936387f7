/* NumPy's .npy files. */
#pragma once

#include "base/error.h"

/* Writes an f32 matrix, replacing any file at `path`. */
bool rq_npy_write(const char *path, const float *values, size_t rows, size_t cols, rq_error *error);
