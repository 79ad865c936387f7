/* The low-rank product that an adapter adds to a band. BLAS would be as fast, but its last bits
 * depend on the processor and on the band's size, and a conversion's bytes must not. */
#pragma once

#include <stddef.h>

#include "base/isa.h"

/* values[rows, cols] += scale · left[rows, rank] · right[rank, cols] */
typedef struct rq_product {
    float *values;
    const float *left, *right;
    size_t values_stride, left_stride; /* from one row to the next */
    size_t rows, rank, cols;
    float scale;
} rq_product;

void rq_add_product(const rq_product *product, rq_isa isa);

/* A kernel takes the first `count` columns, a multiple of RQ_PRODUCT_STEP. */
enum { RQ_PRODUCT_STEP = 32 };
typedef void rq_product_kernel(const rq_product *product, size_t count);
RQ_DECLARE_SIMD(rq_product_kernel, rq_add_product);
