/* Dense algebra: views of f32 matrices, and a table of operations on them. */
#pragma once

#include "base/error.h"

/* A view of a matrix. Its sizes and stride fit an int. */
typedef struct rq_dense {
    float *values;
    size_t rows, cols;
    size_t stride;   /* from one row to the next, or if it is transposed, one column */
    bool transposed; /* which a result never is */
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

/* Of a square matrix, as one column. */
static inline rq_dense rq_diagonal(rq_dense matrix) {
    return (rq_dense){matrix.values, matrix.rows, 1, matrix.stride + 1, false};
}

/* One way to do the arithmetic. Every matrix lies in the memory of its `device`, which each
 * function takes first. */
typedef struct rq_algebra {
    void *device;

    /* result = scale · left · right, or with `add`, result += that. */
    void (*gemm)(void *device, rq_dense result, float scale, rq_dense left, rq_dense right,
                 bool add);
    /* Adds scale · factor · factorᵀ to the lower triangle of `result`, and may to the rest. */
    void (*add_gram)(void *device, rq_dense result, float scale, rq_dense factor);

    /* The first replaces the lower triangle with L, where L·Lᵀ is the matrix, and is false unless
     * that is positive definite. The second replaces `columns` with triangle⁻¹ · columns, for such
     * an L or its transpose. */
    bool (*cholesky)(void *device, rq_dense matrix);
    void (*solve)(void *device, rq_dense triangle, rq_dense columns);

    /* The rest are NULL where its memory is the host's. Buffers start as zeros, and are released
     * together. */
    float *(*allocate)(void *device, size_t count, rq_error *error);
    void (*release)(void *device);
    /* Either side may be host memory, which must stay as it is until `finish`. */
    void (*copy)(void *device, void *to, const void *from, size_t bytes);
    /* Waits for the work so far, and reports its first failure. */
    bool (*finish)(void *device, rq_error *error);
    /* result[i][j] = from[rows[i]][cols[j]], where a NULL list counts up from 0. */
    void (*gather)(void *device, rq_dense result, rq_dense from, const uint32_t *rows,
                   const uint32_t *cols);
    /* Copies the lower triangle to the upper. */
    void (*mirror)(void *device, rq_dense matrix);
    const struct rq_grid_kernels *grids; /* with which it rounds a matrix in that memory */
    const struct rq_trellis_kernels *trellises;
} rq_algebra;

/* On the host, in f32. All but `solve` use all threads, and that one may. */
extern const rq_algebra rq_openblas;

/* The same, but its products, also within the last two, round their factors to bf16 and sum in f32,
 * with the same bits on any number of threads. It is rq_openblas where the processor has no units
 * for bf16. */
const rq_algebra *rq_quick_algebra(void);

/* For matrices in host memory: this one if it reaches them. */
static inline const rq_algebra *rq_host_algebra(const rq_algebra *algebra) {
    return algebra->allocate ? &rq_openblas : algebra;
}

/* For products that must have all of f32's digits, as a reference's must. */
static inline void rq_gemm(rq_dense result, float scale, rq_dense left, rq_dense right, bool add) {
    rq_openblas.gemm(NULL, result, scale, left, right, add);
}

/* outputs[count, rows] = inputs[count, cols] · weights[rows, cols]ᵀ */
static inline void rq_apply_weights(const float *weights, size_t rows, size_t cols,
                                    const float *inputs, size_t count, float *outputs) {
    rq_gemm(rq_dense_of(outputs, count, rows), 1, rq_dense_of(inputs, count, cols),
            rq_transposed(rq_dense_of(weights, rows, cols)), false);
}
