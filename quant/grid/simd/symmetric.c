#include "quant/grid/symmetric.h"

#include "quant/grid/simd/scale.h"

static vf code_of(vf x, vf inverse) {
    return vf_nearest_code(x * inverse, -RQ_SYMMETRIC_ZERO, RQ_SYMMETRIC_ZERO - 1);
}

static vf refit(const struct tile *tile, vf start, vf *merit) {
    const vf inverse = vf_inverse(start);
    vf sum_qq = vf_splat(0), sum_qx = sum_qq;
    for (size_t k = 0; k < tile->size; k++) {
        const vf q = code_of(tile->x[k], inverse);
        sum_qq = vf_fma(q, q, sum_qq);
        sum_qx = vf_fma(q, tile->x[k], sum_qx);
    }
    const vf scale = sum_qx / sum_qq;
    *merit = sum_qx * scale;
    return scale;
}

static vf squared_error(const struct tile *tile, vf scale) {
    const vf inverse = vf_inverse(scale);
    vf sum = vf_splat(0);
    for (size_t k = 0; k < tile->size; k++) {
        const vf miss = vf_fma(code_of(tile->x[k], inverse), -scale, tile->x[k]);
        sum = vf_fma(miss, miss, sum);
    }
    return sum;
}

static vf fit_tile(const struct tile *tile, unsigned spared, rq_method method) {
    vf low, high;
    tile_extremes(tile, &low, &high);
    const vf sign = vf_if_less(-low, high, vf_splat(-1), vf_splat(1));
    const vf peak = vf_abs(vf_if_less(-low, high, high, low));
    const vf other = vf_if_less(-low, high, -low, high);
    const vf plain =
        sign * vf_storable_scale(vf_if_less(peak / 8, other / 7, other / 7, peak / 8), spared);
    if (method == RQ_RTN)
        return plain;

    vf best = plain, merit, best_merit = vf_splat(0);
    for (size_t i = 0; i < RQ_COUNT(rq_symmetric_trials); i++) {
        const vf fitted = refit(tile, sign * peak / rq_symmetric_trials[i], &merit);
        best = vf_if_less(best_merit, merit, fitted, best);
        best_merit = vf_max(merit, best_merit);
    }
    const vf found = sign * vf_storable_scale(vf_abs(refit(tile, best, &merit)), spared);
    return vf_if_less(squared_error(tile, found), squared_error(tile, plain), found, plain);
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
