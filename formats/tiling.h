/* How a tensor is cut into bands. The cut depends on the tensor alone, never on the thread count,
 * so sums over bands come out the same everywhere. */
#pragma once

#include "quant/band.h"

/* Rows of one matrix of a tensor. */
typedef struct rq_window {
    size_t matrix, matrix_rows;
    size_t first_row, rows, cols;
} rq_window;

typedef struct rq_tiling {
    size_t matrix_rows, cols;
    size_t band_rows;
    size_t count;
} rq_tiling;

/* A cut that suits a tensor of this shape in both encodings. Bands start on multiples of 32 rows.
 * Between plain types, what is not a matrix or a stack, of ordinary width, is recut as one, whose
 * rows join the tensor's unless those are wider than RQ_MAX_COLS. */
rq_tiling rq_tiling_of(const rq_shape *shape, rq_encoding a, rq_encoding b);
rq_window rq_tiling_window(const rq_tiling *tiling, size_t index);

/* A band is worked on in strips of this many rows, which fit the cache as floats. */
size_t rq_strip_rows(rq_encoding encoding);

/* The window's band, with its parts not yet placed. */
rq_band rq_window_band(const rq_window *window, rq_encoding encoding);
/* Where the window's share of a part starts within the whole tensor's. */
uint64_t rq_window_offset(const rq_window *window, rq_encoding encoding, int part);
/* How many values of the tensor come before the window. */
uint64_t rq_window_start(const rq_window *window);
