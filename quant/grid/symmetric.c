#include "quant/grid/symmetric.h"

#include "quant/grid/rounder.h"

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

static float fit_group(const float *x, size_t size, rq_method method) {
    float low, high;
    rq_extremes(x, size, &low, &high);
    /* Only the negative side has a code of 8, so a positive extreme takes a negative scale. */
    const float sign = -low < high ? -1 : 1;
    const float peak = fabsf(-low < high ? high : low), other = -low < high ? -low : high;
    const float plain = sign * rq_storable_scale(peak / 8 < other / 7 ? other / 7 : peak / 8);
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
    const float found = sign * rq_storable_scale(fabsf(refit(x, size, best, &merit)));
    return squared_error(x, size, found) < squared_error(x, size, plain) ? found : plain;
}

static void set_grid(const rq_band *band, size_t row, size_t col, rq_grid grid) {
    rq_int4.set_grid(band, row, col, (rq_grid){grid.scale, -RQ_SYMMETRIC_ZERO * grid.scale});
}

static void fit(const rq_band *band, const float *values, rq_method method) {
    const size_t group = band->encoding.option, cols = band->cols;
    for (size_t row = 0; row < band->rows; row++)
        for (size_t k = 0; k < cols; k += group) {
            const float scale = fit_group(values + row * cols + k, rq_min(group, cols - k), method);
            set_grid(band, row, k, (rq_grid){.scale = scale});
        }
}

static void decode(const rq_band *band, rq_span span, float *values) {
    rq_int4.kernels[RQ_ISA_SCALAR]->decode(band, span, values);
}

static void round_span(const rq_band *band, rq_span span, const float *values) {
    rq_int4.kernels[RQ_ISA_SCALAR]->round(band, span, values);
}

static rq_lattice lattice(rq_encoding encoding) {
    return (rq_lattice){encoding.option, 4, RQ_SIGNED};
}

static rq_grid grid_at(const rq_band *band, size_t row, size_t col) {
    return rq_int4.grid(band, row, col);
}

static const rq_kernels reference = {.decode = decode, .fit = fit, .round = round_span};

const rq_codec rq_int4_symmetric = {
    .name = "int4",
    .variant = ":sym",
    .option_kind = RQ_GROUP_OPTION,
    .default_option = 128,
    .parts = {{".q4", RQ_U8, RQ_PER_WEIGHT, 4}, {".sm", RQ_F16, RQ_PER_GROUP, 2}},
    .decodes_as = &rq_int4,
    .kernels = RQ_VARIANTS(&reference, &rq_symmetric),
    .rounder = &rq_centred_grid_rounder,
    .lattice = lattice,
    .grid = grid_at,
    .set_grid = set_grid,
};
