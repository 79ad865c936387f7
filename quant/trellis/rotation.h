/* An orthogonal map that spreads each value of a row over at least half of it, at any width.
 *
 * Its span is the largest power of two within the width. The first so many values go through a
 * Hadamard transform. Unless those are all, the last so many then get seeded signs and go through
 * another. Every instruction set gives the same bits. */
#pragma once

#include <math.h>
#include <stddef.h>
#include <stdint.h>

#include "base/isa.h"

static inline size_t rq_rotation_span(size_t width) {
    return (size_t)1 << (63 - __builtin_clzll(width));
}

static inline float rq_rotation_factor(size_t span) {
    return (float)(1 / sqrt((double)span));
}

#define RQ_SIGN_SEED 0x9E3779B1U
/* The sign bit of a float, or zero. It takes a uint32_t, or a vector of them. */
#define RQ_SIGN_OF(col) ((col) * (col)*RQ_SIGN_SEED & 0x80000000U)

/* Rotates the products of a row with `factors`. `to` may be the row itself. */
void rq_rotate(float *to, const float *row, const float *factors, size_t width, rq_isa isa);
void rq_unrotate(float *row, size_t width, rq_isa isa);

/* The SIMD variants take spans of at least RQ_SIMD_SPAN. */
enum { RQ_SIMD_SPAN = 256 };

typedef struct rq_rotation_kernels {
    void (*multiply)(float *to, const float *row, const float *factors, size_t width);
    /* Butterflies 1, 2, 4 and so on apart, and then one factor. */
    void (*transform)(float *values, size_t span, float factor);
    /* Without the signs, the second transform would gather again what the first has spread. */
    void (*flip_signs)(float *row, size_t first, size_t span);
} rq_rotation_kernels;

RQ_DECLARE_SIMD(extern const rq_rotation_kernels, rq_rotation_kernels);
