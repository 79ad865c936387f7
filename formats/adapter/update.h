/* A view of a tensor with an adapter's update in it, which is computed as each band is read. */
#pragma once

#include "formats/tensor.h"

/* A matrix within a plain tensor of the adapter's file. With no tensor, it is all ones. */
typedef struct rq_factor {
    const rq_tensor *tensor;
    uint64_t first; /* these three count values */
    size_t row_stride, col_stride;
} rq_factor;

static inline rq_factor rq_factor_transposed(rq_factor factor) {
    return (rq_factor){factor.tensor, factor.first, factor.col_stride, factor.row_stride};
}

/* W + scale · left · right. A rank of zero leaves W as it is. */
typedef struct rq_update {
    rq_factor left, right;
    size_t rank;
    float scale;
    const rq_tensor *magnitudes; /* NULL, or DoRA's: the norm that each row is then given */
    bool by_column;              /* in an embedding, it is each column's */
} rq_update;

/* Takes one update for each matrix, which must outlive the view; a vector is a matrix of one row.
 * The result is rounded to the tensor's own floats, as PEFT's is. Codes become f32. */
bool rq_view_updated(rq_tensor *tensor, const rq_update *updates, rq_arena *arena, rq_error *error);
