/* affine: the form in memory of other people's packed integers, whose readers unpack into it. A
 * weight is (code − zero) · scale + offset in f32, with a byte for each code. Never stored. */
#pragma once

#include "quant/codec.h"

typedef struct rq_affine_grid {
    float scale, zero, offset;
} rq_affine_grid;

/* The lattice's group is from 1 to 2^20: give a whole row its width, rounded up to 128. */
rq_encoding rq_affine_encoding(rq_lattice lattice);

static inline uint8_t *rq_affine_codes(const rq_band *band, size_t row) {
    return (uint8_t *)band->parts[0] + row * band->cols;
}

static inline rq_affine_grid *rq_affine_grids(const rq_band *band, size_t row) {
    return (rq_affine_grid *)band->parts[1] + row * rq_group_count(band);
}

static inline float rq_affine_value(rq_affine_grid grid, uint8_t code) {
    return ((float)code - grid.zero) * grid.scale + grid.offset;
}

RQ_DECLARE_SIMD(extern const rq_kernels, rq_affine);
