/* Sums over columns for kernels that have a row in each lane. */
#pragma once

#include <math.h>

#include "base/dense.h"
#include "base/simd/vector.h"

/* sums += matrix · x, for a multiple of eight rows. */
static inline void add_product(vf *restrict sums, rq_dense matrix, const vf *restrict x) {
    enum { ROWS = 8 };
    for (size_t i = 0; i < matrix.rows; i += ROWS) {
        const float *rows = matrix.values + i * matrix.stride;
        vf held[ROWS];
        memcpy(held, sums + i, sizeof held);
        for (size_t k = 0; k < matrix.cols; k++)
            for (size_t j = 0; j < ROWS; j++)
                held[j] = vf_fma(vf_splat(rows[j * matrix.stride + k]), x[k], held[j]);
        memcpy(sums + i, held, sizeof held);
    }
}

static inline vf dot(const vf *a, const vf *b, size_t count) {
    vf sum = vf_splat(0);
    for (size_t k = 0; k < count; k++)
        sum = vf_fma(a[k], b[k], sum);
    return sum;
}

/* To at most 1, so that no loss overflows. */
static inline void normalize(float *to, const float *weights, size_t stride, size_t count) {
    float heaviest = 0;
    for (size_t k = 0; k < count; k++)
        heaviest = fmaxf(heaviest, weights[k * stride]);
    for (size_t k = 0; k < count; k++)
        to[k] = weights[k * stride] / heaviest;
}
