#include "quant/grid/symmetric.h"

#include "quant/grid/simd/scale.h"

enum { TRIALS = RQ_COUNT(rq_symmetric_trials) };

INLINE vf code_of(vf x, vf inverse, float reach) {
    return vf_code_within(x * inverse, reach, -RQ_SYMMETRIC_ZERO, RQ_SYMMETRIC_ZERO - 1);
}

/* The scales share one pass, so that no sum waits for its own last step. Each takes the group's
 * peak to its entry of `reaches`. */
INLINE void refit(const struct tile *tile, size_t count, const float *reaches, vf *scales,
                  vf *merits) {
    vf inverses[TRIALS], sums_qq[TRIALS] = {0}, sums_qx[TRIALS] = {0};
    UNROLLED (i, count)
        inverses[i] = vf_inverse(scales[i]);
    for (size_t k = 0; k < tile->size; k++)
        UNROLLED (i, count) {
            const vf q = code_of(tile->x[k], inverses[i], reaches[i]);
            sums_qq[i] = vf_fma(q, q, sums_qq[i]);
            sums_qx[i] = vf_fma(q, tile->x[k], sums_qx[i]);
        }
    UNROLLED (i, count) {
        scales[i] = sums_qx[i] / sums_qq[i];
        merits[i] = sums_qx[i] * scales[i];
    }
}

/* The first, unless the second has the smaller squared error. */
static vf better_of(const struct tile *tile, const vf scales[2]) {
    const vf inverses[2] = {vf_inverse(scales[0]), vf_inverse(scales[1])};
    vf errors[2] = {0};
    for (size_t k = 0; k < tile->size; k++)
        UNROLLED (i, 2) {
            const vf x = tile->x[k];
            const vf miss = vf_fma(code_of(x, inverses[i], INFINITY), -scales[i], x);
            errors[i] = vf_fma(miss, miss, errors[i]);
        }
    return vf_if_less(errors[1], errors[0], scales[1], scales[0]);
}

static vf fit_tile(const struct tile *tile, unsigned spared, rq_method method) {
    const vf low = tile->low, high = tile->high;
    const vf sign = vf_if_less(-low, high, vf_splat(-1), vf_splat(1));
    const vf peak = vf_abs(vf_if_less(-low, high, high, low));
    const vf other = vf_if_less(-low, high, -low, high);
    const vf plain =
        sign * vf_storable_scale(vf_if_less(peak / 8, other / 7, other / 7, peak / 8), spared);
    if (method == RQ_RTN)
        return plain;

    vf fitted[TRIALS], merits[TRIALS], best = plain, best_merit = vf_splat(0);
    for (size_t i = 0; i < TRIALS; i++)
        fitted[i] = sign * peak / rq_symmetric_trials[i];
    refit(tile, TRIALS, rq_symmetric_trials, fitted, merits);
    for (size_t i = 0; i < TRIALS; i++) {
        best = vf_if_less(best_merit, merits[i], fitted[i], best);
        best_merit = vf_max(merits[i], best_merit);
    }
    refit(tile, 1, &(const float){INFINITY}, &best, merits);
    return better_of(tile, (vf[]){plain, sign * vf_storable_scale(vf_abs(best), spared)});
}

static void fit(const rq_band *band, const float *values, rq_method method) {
    const size_t groups = rq_group_count(band);
    struct tile tile;
    for (size_t row = 0; row < band->rows; row += LANES)
        for (size_t group = 0; group < groups; group++) {
            load_tile(&tile, band, values, row, group);
            const vf scale = fit_tile(&tile, rq_spared_digits(band), method);
            uint16_t *pair = rq_offset_grids(band, row) + 2 * group;
            scatter_f16(&tile, pair, 2 * groups, scale);
            scatter_f16(&tile, pair + 1, 2 * groups, (float)-RQ_SYMMETRIC_ZERO * scale);
        }
}

const rq_kernels RQ_SIMD(rq_symmetric) = {
    .decode = RQ_SIMD(rq_offset_decode), .fit = fit, .round = RQ_SIMD(rq_offset_round)};
