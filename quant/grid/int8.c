#include "quant/grid/int8.h"

#include "quant/grid/rounder.h"

static void decode(const rq_band *band, rq_span span, float *values) {
    const int8_t *codes = rq_int8_codes(band, span.row);
    const uint16_t *scales = rq_int8_scales(band, span.row);
    for (size_t k = span.begin; k < span.end; k++)
        values[k] = (float)codes[k] * rq_f16_to_float(scales[k / band->encoding.option]);
}

static float squared_error(const float *x, size_t size, float scale) {
    const float inverse = rq_inverse(scale);
    float sum = 0;
    for (size_t k = 0; k < size; k++) {
        const float miss = fmaf(rq_nearest_code(x[k] * inverse, -128, 127), -scale, x[k]);
        sum = fmaf(miss, miss, sum);
    }
    return sum;
}

static float fit_group(const float *x, size_t size, unsigned spared, rq_method method) {
    float low, high;
    rq_extremes(x, size, &low, &high);
    const float peak = fabsf(-low < high ? high : low);
    float best = rq_storable_scale(peak / 127, spared);
    if (method == RQ_RTN)
        return best;

    /* Only the negative side has a code of 128, so a positive extreme takes a negative scale. */
    const float sign = -low < high ? -1 : 1;
    float least = squared_error(x, size, best);
    for (size_t i = 0; i < RQ_COUNT(rq_int8_trials); i++) {
        const float scale = sign * rq_storable_scale(peak / rq_int8_trials[i], spared);
        const float error = squared_error(x, size, scale);
        if (error < least) {
            least = error;
            best = scale;
        }
    }
    return best;
}

static void fit(const rq_band *band, const float *values, rq_method method) {
    const size_t group = band->encoding.option, cols = band->cols;
    for (size_t row = 0; row < band->rows; row++)
        for (size_t k = 0; k < cols; k += group)
            rq_int8_scales(band, row)[k / group] = rq_float_to_f16(fit_group(
                values + row * cols + k, rq_min(group, cols - k), rq_spared_digits(band), method));
}

static void round_span(const rq_band *band, rq_span span, const float *values) {
    int8_t *codes = rq_int8_codes(band, span.row);
    const uint16_t *scales = rq_int8_scales(band, span.row);
    for (size_t k = span.begin; k < span.end; k++) {
        const float inverse = rq_inverse(rq_f16_to_float(scales[k / band->encoding.option]));
        codes[k] = (int8_t)rq_nearest_code(values[k] * inverse, -128, 127);
    }
}

static rq_lattice lattice(rq_encoding encoding) {
    return (rq_lattice){encoding.option, 8, RQ_SIGNED};
}

static rq_grid grid_at(const rq_band *band, size_t row, size_t col) {
    const float scale = rq_f16_to_float(rq_int8_scales(band, row)[col / band->encoding.option]);
    return (rq_grid){scale, -128 * scale};
}

static void set_grid(const rq_band *band, size_t row, size_t col, rq_grid grid) {
    rq_int8_scales(band, row)[col / band->encoding.option] = rq_float_to_f16(grid.scale);
}

static void read_codes(const rq_band *band, size_t row, uint8_t *codes) {
    memcpy(codes, rq_int8_codes(band, row), band->cols);
}

static const rq_kernels reference = {.decode = decode, .fit = fit, .round = round_span};

#define INT8_TRAITS                                                                    \
    .name = "int8", .option_kind = RQ_GROUP_OPTION, .default_option = 128,             \
    .parts = {{".q8", RQ_I8, RQ_PER_WEIGHT, 8}, {".s", RQ_F16, RQ_PER_GROUP, 1}},      \
    .kernels = RQ_VARIANTS(&reference, &rq_int8), .rounder = &rq_centred_grid_rounder, \
    .lattice = lattice, .grid = grid_at, .set_grid = set_grid, .read_codes = read_codes

const rq_codec rq_int8_bf16 = {INT8_TRAITS, .variant = ":bf16", .decodes_as = &rq_int8,
                               .spared_digits = RQ_BF16_SPARES};

const rq_codec rq_int8 = {
    INT8_TRAITS,
    .offers = {[RQ_FOR_BUDGETS] = RQ_EVERY_GROUP,
               [RQ_FOR_ADVICE] = {1, {128}},
               [RQ_FOR_CARRYING] = RQ_EVERY_GROUP},
    .for_bf16 = &rq_int8_bf16,
};
