/* int4: a weight is q · s + m, with q from 0 to 15 and an f16 scale s and offset m for each group
 * of a row. Even columns are in the low nibbles. */
#pragma once

#include "quant/codec.h"

/* The grids that `search` starts from: how far each end moves in, as a share of the range. */
static const struct {
    float low, high;
} rq_int4_trials[] = {{0, 0}, {0, 0.035f}, {0.035f, 0}, {0.035f, 0.035f}};

static inline uint8_t *rq_int4_codes(const rq_band *band, size_t row) {
    return (uint8_t *)band->parts[0] + row * rq_ceil_div(band->cols, 2);
}

/* Each group's scale, then its offset. */
static inline uint16_t *rq_int4_grids(const rq_band *band, size_t row) {
    return (uint16_t *)band->parts[1] + row * rq_group_count(band) * 2;
}

RQ_DECLARE_SIMD(extern const rq_kernels, rq_int4);
