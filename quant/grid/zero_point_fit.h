/* Finds a grid that has zero among its points by trying them, for any number of lanes. */
#pragma once

#include "quant/grid/simd/scale.h"
#include "quant/grid/symmetric.h"
#include "quant/grid/zero_point.h"
#include "quant/lanes.h"

struct search {
    struct tile tile;
    unsigned spared;
    vf low, high;         /* which zero lies between */
    vf scale, zero, loss; /* of the best so far */
};

/* The grid on which the further extreme lies `clipped` steps past its end. */
static inline vf scale_for(const struct search *search, vf zero, float clipped) {
    const vf least = vf_splat(0.5f);
    const vf up = search->high / vf_max((float)RQ_INT4_TOP - zero + clipped, least);
    const vf down = vf_abs(search->low) / vf_max(zero + clipped, least);
    return vf_storable_scale(vf_max(up, down), search->spared);
}

enum { TOGETHER = LANES == 8 ? 2 : 4 }; /* grids whose terms fit the registers */

/* The grids share a pass, so that no sum waits for its own last step. `weights` may be NULL. */
INLINE void find_losses(const struct tile *tile, const float *weights, size_t count,
                        const vf *scales, const vf *zeros, vf *losses) {
    vf inverses[TOGETHER];
    UNROLLED (i, count) {
        inverses[i] = vf_inverse(scales[i]);
        losses[i] = vf_splat(0);
    }
    for (size_t k = 0; k < tile->size; k++)
        UNROLLED (i, count) {
            const vf x = tile->x[k], lowest = -zeros[i], highest = (float)RQ_INT4_TOP - zeros[i];
            const vf code = vf_round(vf_min(vf_max(x * inverses[i], lowest), highest));
            const vf miss = vf_fma(code, -scales[i], x);
            losses[i] = vf_fma(miss * (weights ? weights[k] : 1), miss, losses[i]);
        }
}

/* Starts from the grid that spans the extremes. Returns where zero would best lie on it. */
INLINE vf begin_search(struct search *search, const float *weights, bool is_symmetric) {
    search->low = vf_min(search->tile.low, vf_splat(0));
    search->high = vf_max(search->tile.high, vf_splat(0));
    const vf place = vf_abs(search->low) * vf_inverse(search->high - search->low) * RQ_INT4_TOP;
    const vf middle = vf_splat(RQ_SYMMETRIC_ZERO - 0.5f);
    const vf wanted = is_symmetric ? middle : vf_clamp(place, 0, RQ_INT4_TOP);
    search->zero = vf_round(wanted);
    search->scale = scale_for(search, search->zero, 0);
    vf loss;
    find_losses(&search->tile, weights, 1, &search->scale, &search->zero, &loss);
    search->loss = loss;
    return wanted;
}

/* Tries the zeros on both sides of `wanted`, each with an even number of scales. */
INLINE void try_grids(struct search *search, const float *weights, vf wanted, size_t scale_count) {
    const float least_clipped = -0.3f, most_clipped = 2.1f;
    const vf above = vf_clamp(vf_ceil(wanted), 1, RQ_INT4_TOP);
    for (size_t first = 0; first < 2 * scale_count; first += TOGETHER) {
        vf scales[TOGETHER], zeros[TOGETHER], losses[TOGETHER];
        UNROLLED (i, TOGETHER) {
            const size_t step = (first + i) / 2;
            const float share = ((float)step + 0.5f) / (float)scale_count;
            zeros[i] = above - (float)(i % 2);
            scales[i] = scale_for(search, zeros[i],
                                  least_clipped + share * share * (most_clipped - least_clipped));
        }
        find_losses(&search->tile, weights, TOGETHER, scales, zeros, losses);
        UNROLLED (i, TOGETHER) {
            search->scale = vf_if_less(losses[i], search->loss, scales[i], search->scale);
            search->zero = vf_if_less(losses[i], search->loss, zeros[i], search->zero);
            search->loss = vf_if_less(losses[i], search->loss, losses[i], search->loss);
        }
    }
}

static inline void fit(const rq_band *band, const float *values, rq_method method) {
    enum { SCALES = 4 };
    const size_t groups = rq_group_count(band);
    struct search search;
    search.spared = rq_spared_digits(band);
    for (size_t row = 0; row < band->rows; row += LANES)
        for (size_t group = 0; group < groups; group++) {
            load_tile(&search.tile, band, values, row, group);
            const vf wanted = begin_search(&search, NULL, false);
            try_grids(&search, NULL, wanted, method == RQ_RTN ? 0 : SCALES);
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
        float shares[RQ_MAX_GROUP];
        normalize(shares, weights + first, 1, rq_min(block->group, band->cols - first));
        for (size_t row = 0; row < band->rows; row += LANES) {
            load_tile(&search.tile, band, block->rows, row, group);
            try_grids(&search, shares, begin_search(&search, shares, is_symmetric), SCALES);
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
