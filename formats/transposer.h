/* Reading columns of a stored matrix, for layouts that put the output rows last.
 *
 * A band needs a few bytes of every stored row, and a system call for each would cost more than
 * converting them. So wide slabs of columns are read, and shared among bands and threads. */
#pragma once

#include "formats/tensor.h"

typedef struct rq_transposer rq_transposer;

/* It lives as long as the arena, and takes memory only for the slabs that are in use together. */
rq_transposer *rq_transposer_new(rq_arena *arena, rq_error *error);

/* Its own where it is plain, else f32. */
rq_encoding rq_column_encoding(const rq_tensor *tensor);

/* Fills `data` with `count` columns of one matrix, each contiguous. The tensor has at most
 * RQ_MAX_COLS rows of elements of 16 bits or more, and must outlive the transposer. For any
 * thread. */
bool rq_read_columns(rq_transposer *transposer, const rq_tensor *tensor, size_t matrix,
                     size_t first, size_t count, void *data, rq_error *error);
