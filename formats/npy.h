/* NumPy's .npy files. */
#pragma once

#include <stdio.h>

#include "base/error.h"
#include "quant/dtype.h"

/* Replaces any file at `path` with a header for f32 or f16. The caller writes the values. */
FILE *rq_npy_create(const char *path, rq_dtype dtype, const rq_shape *shape, rq_error *error);

/* Reports any write that failed. */
bool rq_npy_close(FILE *file, const char *path, rq_error *error);
