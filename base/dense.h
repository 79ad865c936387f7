/* Dense algebra in f32, on all threads. OpenBLAS does the arithmetic, a tile on each of ours, and
 * is called from nowhere else: its own threads spin while they wait, and heed no --threads. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* A view of a matrix. Its sizes and stride fit an int. */
typedef struct rq_dense {
    float *values;
    size_t rows, cols;
    size_t stride;   /* from one row to the next, or if it is transposed, one column */
    bool transposed; /* which only the factors of a product may be */
} rq_dense;

/* Rows that follow one another. Only a result is ever written. */
static inline rq_dense rq_dense_of(const float *values, size_t rows, size_t cols) {
    return (rq_dense){(float *)values, rows, cols, cols, false};
}

static inline rq_dense rq_transposed(rq_dense matrix) {
    return (rq_dense){matrix.values, matrix.cols, matrix.rows, matrix.stride, !matrix.transposed};
}

static inline rq_dense rq_dense_part(rq_dense matrix, size_t row, size_t col, size_t rows,
                                     size_t cols) {
    const size_t at = matrix.transposed ? col * matrix.stride + row : row * matrix.stride + col;
    return (rq_dense){matrix.values + at, rows, cols, matrix.stride, matrix.transposed};
}

/* result = scale · left · right, or with `add`, result += that. */
void rq_gemm(rq_dense result, float scale, rq_dense left, rq_dense right, bool add);

/* outputs[count, rows] = inputs[count, cols] · weights[rows, cols]ᵀ */
static inline void rq_apply_weights(const float *weights, size_t rows, size_t cols,
                                    const float *inputs, size_t count, float *outputs) {
    rq_gemm(rq_dense_of(outputs, count, rows), 1, rq_dense_of(inputs, count, cols),
            rq_transposed(rq_dense_of(weights, rows, cols)), false);
}

/* Adds scale · factor · factorᵀ to the lower triangle of `result`. */
void rq_add_gram(rq_dense result, float scale, rq_dense factor);

/* Replaces the lower triangle with L, where L·Lᵀ is the matrix. False unless that is positive
 * definite. */
bool rq_cholesky(rq_dense matrix);

/* Replaces `columns` with (L·Lᵀ)⁻¹ · columns, on the calling thread. */
void rq_cholesky_solve(rq_dense lower, rq_dense columns);
