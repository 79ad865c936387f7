/* NumPy's .npy files. */
#pragma once

#include "base/arena.h"
#include "base/output.h"
#include "quant/dtype.h"

/* Begins the output with a header for f32, f16 or i32. The caller writes the values, and ends it.
 */
bool rq_npy_begin(rq_output *output, const char *path, rq_dtype dtype, const rq_shape *shape,
                  rq_error *error);

/* The same in two steps, for a shape that is known only later. */
bool rq_npy_create(rq_output *output, const char *path, rq_error *error);
void rq_npy_write_header(const rq_output *output, rq_dtype dtype, const rq_shape *shape);

typedef struct rq_npy_integers {
    size_t rows, cols;
    int64_t *values; /* by rows, whatever the file's order */
} rq_npy_integers;

/* Reads a matrix of at most `limit` little-endian integers of any size. */
bool rq_npy_read_integers(rq_npy_integers *matrix, const char *path, size_t limit, rq_arena *arena,
                          rq_error *error);
