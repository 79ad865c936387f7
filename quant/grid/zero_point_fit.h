/* Finds a grid that has zero among its points by trying them, for any number of lanes. */
#pragma once

#include "quant/grid/simd/scale.h"
#include "quant/grid/symmetric.h"
#include "quant/grid/zero_point.h"
#include "quant/lanes.h"

struct search {
    struct tile tile;
    float weights[RQ_MAX_GROUP];
    unsigned spared;
    vf low, high;         /* which zero lies between */
    vf scale, zero, loss; /* of the best so far */
};

static inline vf loss_of(const struct search *search, vf scale, vf zero) {
    const vf inverse = vf_inverse(scale), lowest = -zero, highest = (float)RQ_INT4_TOP - zero;
    vf sum = vf_splat(0);
    for (size_t k = 0; k < search->tile.size; k++) {
        const vf x = search->tile.x[k];
        const vf miss = vf_fma(vf_round(vf_min(vf_max(x * inverse, lowest), highest)), -scale, x);
        sum = vf_fma(miss * search->weights[k], miss, sum);
    }
    return sum;
}

/* The grid on which the further extreme lies `clipped` steps past its end. */
static inline vf scale_for(const struct search *search, vf zero, float clipped) {
    const vf least = vf_splat(0.5f);
    const vf up = search->high / vf_max((float)RQ_INT4_TOP - zero + clipped, least);
    const vf down = vf_abs(search->low) / vf_max(zero + clipped, least);
    return vf_storable_scale(vf_max(up, down), search->spared);
}

static inline void try_grid(struct search *search, vf zero, float clipped) {
    const vf scale = scale_for(search, zero, clipped), loss = loss_of(search, scale, zero);
    search->scale = vf_if_less(loss, search->loss, scale, search->scale);
    search->zero = vf_if_less(loss, search->loss, zero, search->zero);
    search->loss = vf_if_less(loss, search->loss, loss, search->loss);
}

/* Starts from the grid that spans the extremes. Returns where zero would best lie on it. */
static inline vf begin_search(struct search *search, bool is_symmetric) {
    tile_extremes(&search->tile, &search->low, &search->high);
    search->low = vf_min(search->low, vf_splat(0));
    search->high = vf_max(search->high, vf_splat(0));
    const vf place = vf_abs(search->low) * vf_inverse(search->high - search->low) * RQ_INT4_TOP;
    const vf middle = vf_splat(RQ_SYMMETRIC_ZERO - 0.5f);
    const vf wanted = is_symmetric ? middle : vf_clamp(place, 0, RQ_INT4_TOP);
    search->zero = vf_round(wanted);
    search->scale = scale_for(search, search->zero, 0);
    search->loss = loss_of(search, search->scale, search->zero);
    return wanted;
}

/* Tries the zeros on both sides of `wanted`, with so many scales each. */
static inline void try_grids(struct search *search, vf wanted, int scales) {
    const float least_clipped = -0.3f, most_clipped = 2.1f;
    const vf above = vf_clamp(vf_ceil(wanted), 1, RQ_INT4_TOP);
    for (int i = 0; i < scales; i++) {
        const float share = ((float)i + 0.5f) / (float)scales;
        const float clipped = least_clipped + share * share * (most_clipped - least_clipped);
        try_grid(search, above, clipped);
        try_grid(search, above - 1, clipped);
    }
}

static inline void fit(const rq_band *band, const float *values, rq_method method) {
    enum { SCALES = 4 };
    const size_t groups = rq_group_count(band);
    struct search search;
    search.spared = rq_spared_digits(band);
    for (size_t k = 0; k < RQ_MAX_GROUP; k++)
        search.weights[k] = 1;
    for (size_t row = 0; row < band->rows; row += LANES)
        for (size_t group = 0; group < groups; group++) {
            load_tile(&search.tile, band, values, row, group);
            const vf wanted = begin_search(&search, false);
            try_grids(&search, wanted, method == RQ_RTN ? 0 : SCALES);
            uint16_t *pair = rq_offset_grids(band, row) + 2 * group;
            scatter_f16(&search.tile, pair, 2 * groups, search.scale);
            scatter_f16(&search.tile, pair + 1, 2 * groups, -search.zero * search.scale);
        }
}

/* A symmetric grid with its zero at 7 is the usual one with a negative scale. */
static inline void fit_weighted(const rq_row_block *block, const float *weights) {
    enum { SCALES = 12 };
    const rq_band *band = &block->band;
    const bool is_symmetric = rq_lattice_of(band->encoding).anchor == RQ_SIGNED;
    struct search search;
    search.spared = rq_spared_digits(band);
    for (size_t group = 0, first = 0; first < band->cols; group++, first += block->group) {
        normalize(search.weights, weights + first, 1, rq_min(block->group, band->cols - first));
        for (size_t row = 0; row < band->rows; row += LANES) {
            load_tile(&search.tile, band, block->rows, row, group);
            try_grids(&search, begin_search(&search, is_symmetric), SCALES);
            if (is_symmetric) {
                const vf usual = vf_splat(RQ_SYMMETRIC_ZERO);
                search.scale = vf_if_less(search.zero, usual, -search.scale, search.scale);
                search.zero = usual;
            }
            vf_store(block->scales[2 * group] + row, search.scale);
            vf_store(block->scales[2 * group + 1] + row, -search.zero * search.scale);
        }
    }
}
