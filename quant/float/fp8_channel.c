/* fp8:channel: a weight is an E4M3 float times the f32 scale of its row. */
#include "quant/float/fp8.h"

#include "quant/rounder.h"
#include "quant/stats.h"

static void decode(const rq_band *band, rq_span span, float *values) {
    const uint8_t *codes = rq_fp8_codes(band, span.row);
    for (size_t k = span.begin; k < span.end; k++)
        values[k] = rq_fp8_to_float(codes[k]) * *rq_fp8_row_scale(band, span.row);
}

/* As with blocks, there is nothing to search for. The scale is one that bf16 holds, and f16 too
 * within its range, since transformers casts it to the model's dtype. */
void rq_fp8_fit_rows(const rq_band *band, const float *values, rq_isa isa) {
    for (size_t row = 0; row < band->rows; row++) {
        const float scale = rq_peak(values + row * band->cols, band->cols, isa) / RQ_FP8_MAX;
        *rq_fp8_row_scale(band, row) =
            scale < 1 ? fmaxf(rq_storable_scale(scale, RQ_BF16_SPARES), RQ_F16_MIN_SUBNORMAL)
                      : rq_bf16_to_float(rq_float_to_bf16(scale));
    }
}

static void fit(const rq_band *band, const float *values, rq_method method) {
    (void)method;
    rq_fp8_fit_rows(band, values, RQ_ISA_SCALAR);
}

static void round_span(const rq_band *band, rq_span span, const float *values) {
    uint8_t *codes = rq_fp8_codes(band, span.row);
    const float inverse = rq_inverse(*rq_fp8_row_scale(band, span.row));
    for (size_t k = span.begin; k < span.end; k++)
        codes[k] = rq_float_to_fp8(values[k] * inverse);
}

static void fit_block(const rq_row_block *block, size_t first, size_t count, const rq_lanes *values,
                      const float *weights) {
    (void)first, (void)count, (void)values, (void)weights;
    rq_fp8_fit_rows(&block->band, block->rows, block->isa);
    for (size_t r = 0; r < RQ_ROW_BLOCK; r++)
        block->scales[0][r] = r < block->band.rows ? *rq_fp8_row_scale(&block->band, r) : 1;
}

/* A row block's `codes` hold what they stand for. */
static void round_column(const rq_row_block *block, size_t col, rq_lanes *values) {
    const float *scales = block->scales[0];
    for (size_t r = 0; r < RQ_ROW_BLOCK; r++)
        (*values)[r] = rq_nearest_fp8((*values)[r] / scales[r]) * scales[r];
    memcpy(block->codes[col], *values, sizeof *values);
}

static void store(const rq_row_block *block) {
    const size_t cols = block->band.cols;
    for (size_t k = 0; k < cols; k++)
        for (size_t r = 0; r < block->band.rows; r++)
            block->rows[r * cols + k] = block->codes[k][r];
    rq_round(&block->band, block->rows, block->isa);
}

static float largest(rq_encoding encoding) {
    (void)encoding;
    return 0x1p127f;
}

static const rq_rounder rounder = {
    .round_cols = 1,
    .scales_per_group = 1,
    .ignores_weights = true,
    .largest = largest,
    .fit = fit_block,
    .round = round_column,
    .store = store,
};

static const rq_kernels reference = {.decode = decode, .fit = fit, .round = round_span};

const rq_codec rq_fp8_channel = {
    .name = "fp8",
    .variant = ":channel",
    .parts = {{".f8", RQ_F8_E4M3, RQ_PER_WEIGHT, 8}, {".scale", RQ_F32, RQ_PER_ROW, 1}},
    .kernels = RQ_VARIANTS(&reference, &rq_fp8_channel),
    .rounder = &rounder,
};
