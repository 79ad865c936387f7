/* NumPy's .npy files. */
#pragma once

#include "base/output.h"
#include "quant/dtype.h"

/* Begins the output with a header for f32 or f16. The caller writes the values, and ends it. */
bool rq_npy_begin(rq_output *output, const char *path, rq_dtype dtype, const rq_shape *shape,
                  rq_error *error);
