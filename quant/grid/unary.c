#include "quant/grid/unary.h"

#include "quant/grid/rounder.h"

static void decode(const rq_band *band, rq_span span, float *values) {
    const uint8_t *magnitudes = rq_unary_magnitudes(band, span.row);
    const uint8_t *signs = rq_unary_signs(band, span.row);
    for (size_t k = span.begin; k < span.end; k++) {
        const float value = (float)magnitudes[k] * *rq_unary_scale(band, span.row);
        values[k] = signs[k / 8] >> k % 8 & 1 ? -value : value;
    }
}

static float sum_misses(const float *x, size_t size, float inverse, float largest) {
    float sums[RQ_UNARY_SUMS] = {0};
    for (size_t k = 0; k < size; k++) {
        const float steps = fabsf(x[k]) * inverse;
        const float miss = steps - rq_nearest_code(steps, 0, largest);
        sums[k % RQ_UNARY_SUMS] = fmaf(miss, miss, sums[k % RQ_UNARY_SUMS]);
    }
    for (size_t half = RQ_UNARY_SUMS / 2; half; half /= 2)
        for (size_t i = 0; i < half; i++)
            sums[i] += sums[i + half];
    return sums[0];
}

struct search {
    const float *x;
    size_t size;
    float largest;
    rq_isa isa;
    float best, least_error;
};

static float squared_error(const struct search *search, float scale) {
    static rq_unary_misses *const variants[RQ_ISA_COUNT] = RQ_VARIANTS(sum_misses, rq_unary_misses);
    const size_t whole = search->size - search->size % RQ_SIMD_STEP;
    const float inverse = rq_inverse(scale);
    float total = variants[search->isa](search->x, whole, inverse, search->largest);
    if (whole < search->size)
        total += sum_misses(search->x + whole, search->size - whole, inverse, search->largest);
    return total * scale * scale;
}

static bool improves(struct search *search, float factor) {
    const float scale = rq_storable_scale(search->best * factor, 0);
    const float error = squared_error(search, scale);
    if (!(error < search->least_error))
        return false;
    search->best = scale;
    search->least_error = error;
    return true;
}

/* Clipping the tail buys finer steps. Over a whole row the error is a smooth bowl, so halve the
 * scale while that helps, then close in by ever smaller ratios. */
static float clipped_scale(struct search search) {
    static const float ratios[] = {1.4142135f, 1.1892071f, 1.0905077f, 1.0442737f};
    const float unclipped = search.best;
    search.least_error = squared_error(&search, unclipped);
    while (improves(&search, 0.5f))
        ;
    for (size_t i = 0; i < RQ_COUNT(ratios); i++)
        if (!improves(&search, 1 / ratios[i]) && search.best < unclipped)
            improves(&search, ratios[i]);
    return search.best;
}

void rq_unary_fit(const rq_band *band, const float *values, rq_method method, rq_isa isa) {
    const float largest = (float)band->encoding.option;
    uint8_t *row_largest = band->parts[3];
    for (size_t row = 0; row < band->rows; row++) {
        const float *x = values + row * band->cols;
        const float peak = rq_peak(x, band->cols, isa);
        float scale = rq_storable_scale(peak / largest, 0);
        if (method == RQ_SEARCH)
            scale = clipped_scale((struct search){x, band->cols, largest, isa, .best = scale});
        *rq_unary_scale(band, row) = scale;
        row_largest[row] = (uint8_t)rq_nearest_code(peak * rq_inverse(scale), 0, largest);
    }
}

static void fit(const rq_band *band, const float *values, rq_method method) {
    rq_unary_fit(band, values, method, RQ_ISA_SCALAR);
}

static void round_span(const rq_band *band, rq_span span, const float *values) {
    uint8_t *magnitudes = rq_unary_magnitudes(band, span.row);
    uint8_t *signs = rq_unary_signs(band, span.row);
    const float inverse = rq_inverse(*rq_unary_scale(band, span.row));
    const float largest = (float)band->encoding.option;
    memset(signs + span.begin / 8, 0, rq_unary_sign_bytes(band) - span.begin / 8);
    for (size_t k = span.begin; k < span.end; k++) {
        const float code = rq_nearest_code(values[k] * inverse, -largest, largest);
        magnitudes[k] = (uint8_t)fabsf(code);
        signs[k / 8] |= (uint8_t)((code < 0) << k % 8);
    }
}

static rq_lattice lattice(rq_encoding encoding) {
    return (rq_lattice){0, 33 - (unsigned)__builtin_clz(encoding.option), RQ_SIGNED};
}

static rq_grid grid_at(const rq_band *band, size_t row, size_t col) {
    (void)col;
    const float scale = *rq_unary_scale(band, row);
    return (rq_grid){scale, -ldexpf(scale, (int)lattice(band->encoding).bits - 1)};
}

/* These codes were not rounded from the values that were fitted, so a row's largest may differ. */
static void store_calibrated(const rq_row_block *block) {
    const rq_band *band = &block->band;
    rq_grid_store(block);
    for (size_t row = 0; row < band->rows; row++) {
        size_t largest = 0;
        for (size_t k = 0; k < band->cols; k++)
            largest = rq_max(largest, rq_unary_magnitudes(band, row)[k]);
        ((uint8_t *)band->parts[3])[row] = (uint8_t)largest;
    }
}

static const rq_kernels reference = {.decode = decode, .fit = fit, .round = round_span};
static const rq_rounder rounder = RQ_CENTRED_GRID_ROUNDER(store_calibrated);

const rq_codec rq_unary = {
    .name = "unary",
    .option_kind = RQ_MAGNITUDE_OPTION,
    .default_option = 15,
    .parts = {{".mags", RQ_U8, RQ_PER_WEIGHT, 8},
              {".signs", RQ_U64, RQ_PER_WEIGHT, 1},
              {".scales", RQ_F32, RQ_PER_ROW, 0},
              {".rmm", RQ_U8, RQ_PER_ROW, 0}},
    .kernels = RQ_VARIANTS(&reference, &rq_unary),
    .rounder = &rounder,
    .lattice = lattice,
    .grid = grid_at,
};
