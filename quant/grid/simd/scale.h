/* Fitting scales with one group a lane. Each lane then adds up its group in the reference's
 * order, which is what makes the bytes the same on every instruction set. */
#pragma once

#include "base/simd/unrolling.h"
#include "base/simd/vector.h"
#include "quant/codec.h"

static inline vf vf_inverse(vf scale) {
    const vf zero = vf_splat(0);
    return vf_if_less(zero, vf_abs(scale), 1.0f / scale, zero);
}

static inline vf vf_storable_offset(vf offset, unsigned spared) {
    typedef uint32_t words __attribute__((vector_size(sizeof(vf))));
    const uint32_t unit = 1U << (RQ_F16_SHIFT + spared);
    return (vf)(((words)vf_round_to_f16(offset) + unit / 2) & -unit);
}

static inline vf vf_storable_scale(vf scale, unsigned spared) {
    return vf_storable_offset(vf_if_less(scale, vf_splat(RQ_F16_MIN_NORMAL),
                                         vf_ceil(scale * 0x1p24f) * RQ_F16_MIN_SUBNORMAL, scale),
                              spared);
}

static inline vf vf_nearest_code(vf x, float low, float high) {
    return vf_round(vf_clamp(x, low, high));
}

/* The same, where no x lies further than `reach` from zero. With a constant for that, an end that
 * cannot be passed costs nothing. */
INLINE vf vf_code_within(vf x, float reach, float low, float high) {
    if (-reach < low - 0.5f)
        x = vf_max(x, vf_splat(low));
    if (reach > high + 0.5f)
        x = vf_min(x, vf_splat(high));
    return vf_round(x);
}

static inline vf vf_splat_f16(uint16_t half) {
    return vf_widen((vh){0} + half);
}

/* The same group of LANES rows: x[k] holds element k of each. */
struct tile {
    vf x[RQ_MAX_GROUP];
    vf low, high; /* the extremes */
    size_t size;  /* of the group */
    size_t lanes; /* that hold rows of the band; the others repeat its last */
};

static inline void load_tile(struct tile *tile, const rq_band *band, const float *values,
                             size_t row, size_t group) {
    const size_t first = group * band->encoding.option;
    const size_t size = tile->size = rq_min(band->encoding.option, band->cols - first);
    tile->lanes = rq_min(LANES, band->rows - row);

    const float *rows[LANES];
    for (size_t lane = 0; lane < LANES; lane++)
        rows[lane] = values + (row + rq_min(lane, tile->lanes - 1)) * band->cols + first;

    vf low = vf_splat(INFINITY), high = -low;
    size_t k = 0;
    for (; k + LANES <= size; k += LANES) {
        vf square[LANES];
        for (size_t lane = 0; lane < LANES; lane++)
            square[lane] = vf_load(rows[lane] + k);
        vf_transpose(square);
        for (size_t i = 0; i < LANES; i++) {
            tile->x[k + i] = square[i];
            low = vf_min(square[i], low);
            high = vf_max(square[i], high);
        }
    }
    for (; k < size; k++) {
        for (size_t lane = 0; lane < LANES; lane++)
            tile->x[k][lane] = rows[lane][k];
        low = vf_min(tile->x[k], low);
        high = vf_max(tile->x[k], high);
    }
    tile->low = low;
    tile->high = high;
}

/* Gives each of the tile's rows its lane of `x`, as f16, `stride` values apart. */
static inline void scatter_f16(const struct tile *tile, uint16_t *to, size_t stride, vf x) {
    const vh halves = vf_narrow(x);
    for (size_t lane = 0; lane < tile->lanes; lane++)
        to[lane * stride] = halves[lane];
}
