#include "quant/grid/symmetric.h"

#include "quant/grid/zero_point.h"

static float code_of(float x, float inverse) {
    return rq_nearest_code(x * inverse, -RQ_SYMMETRIC_ZERO, RQ_SYMMETRIC_ZERO - 1);
}

/* The least-squares scale for the codes that `start` gives. `merit` grows with the share of the
 * group's energy that it explains, and is NaN where all codes are zero. */
static float refit(const float *x, size_t size, float start, float *merit) {
    const float inverse = rq_inverse(start);
    float sum_qq = 0, sum_qx = 0;
    for (size_t k = 0; k < size; k++) {
        const float q = code_of(x[k], inverse);
        sum_qq = fmaf(q, q, sum_qq);
        sum_qx = fmaf(q, x[k], sum_qx);
    }
    const float scale = sum_qx / sum_qq;
    *merit = sum_qx * scale;
    return scale;
}

static float squared_error(const float *x, size_t size, float scale) {
    const float inverse = rq_inverse(scale);
    float sum = 0;
    for (size_t k = 0; k < size; k++) {
        const float miss = fmaf(code_of(x[k], inverse), -scale, x[k]);
        sum = fmaf(miss, miss, sum);
    }
    return sum;
}

static float fit_group(const float *x, size_t size, unsigned spared, rq_method method) {
    float low, high;
    rq_extremes(x, size, &low, &high);
    /* Only the negative side has a code of 8, so a positive extreme takes a negative scale. */
    const float sign = -low < high ? -1 : 1;
    const float peak = fabsf(-low < high ? high : low), other = -low < high ? -low : high;
    const float plain =
        sign * rq_storable_scale(peak / 8 < other / 7 ? other / 7 : peak / 8, spared);
    if (method == RQ_RTN)
        return plain;

    float best = plain, merit, best_merit = 0;
    for (size_t i = 0; i < RQ_COUNT(rq_symmetric_trials); i++) {
        const float fitted = refit(x, size, sign * peak / rq_symmetric_trials[i], &merit);
        if (best_merit < merit) {
            best_merit = merit;
            best = fitted;
        }
    }
    const float found = sign * rq_storable_scale(fabsf(refit(x, size, best, &merit)), spared);
    return squared_error(x, size, found) < squared_error(x, size, plain) ? found : plain;
}

static void set_grid(const rq_band *band, size_t row, size_t col, rq_grid grid) {
    rq_offset_set_grid(band, row, col, (rq_grid){grid.scale, -RQ_SYMMETRIC_ZERO * grid.scale});
}

static void fit(const rq_band *band, const float *values, rq_method method) {
    const size_t group = band->encoding.option, cols = band->cols;
    for (size_t row = 0; row < band->rows; row++)
        for (size_t k = 0; k < cols; k += group) {
            const float scale = fit_group(values + row * cols + k, rq_min(group, cols - k),
                                          rq_spared_digits(band), method);
            set_grid(band, row, k, (rq_grid){.scale = scale});
        }
}

static rq_lattice lattice(rq_encoding encoding) {
    return (rq_lattice){encoding.option, 4, RQ_SIGNED};
}

static const rq_kernels reference = {
    .decode = rq_offset_decode, .fit = fit, .round = rq_offset_round};

#define SYMMETRIC_TRAITS                                                                 \
    RQ_LIKE_INT4, .kernels = RQ_VARIANTS(&reference, &rq_symmetric), .lattice = lattice, \
                  .set_grid = set_grid

const rq_codec rq_int4_symmetric_bf16 = {SYMMETRIC_TRAITS, .variant = ":sym:bf16",
                                         .spared_digits = RQ_BF16_SPARES};
const rq_codec rq_int4_symmetric = {SYMMETRIC_TRAITS, .variant = ":sym",
                                    .for_bf16 = &rq_int4_symmetric_bf16};
