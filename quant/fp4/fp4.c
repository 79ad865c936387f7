/* The two codecs. The reference for the search is the SIMD kernels' source, in plain C. */
#define RQ_ONE_LANE
#include "quant/fp4/steps.h"

static void decode(const rq_band *band, rq_span span, float *values) {
    const uint8_t *codes = rq_fp4_codes(band, span.row);
    const rq_fp4_scales scales = rq_fp4_scales_of(band, span.row);
    for (size_t k = span.begin; k < span.end; k++)
        values[k] = rq_fp4_values[codes[k / 2] >> k % 2 * 4 & 15] *
                    rq_fp4_scale(scales, k / band->encoding.codec->block);
}

static unsigned code_of(float x, float inverse) {
    const float level = rq_nearest_fp4(fabsf(x) * inverse);
    unsigned code = 0;
    while (rq_fp4_values[code] != level)
        code++;
    return code && x < 0 ? code + 8 : code;
}

static void round_span(const rq_band *band, rq_span span, const float *values) {
    uint8_t *codes = rq_fp4_codes(band, span.row);
    const rq_fp4_scales scales = rq_fp4_scales_of(band, span.row);
    for (size_t k = span.begin; k < span.end; k += 2) {
        const float inverse = 1 / rq_fp4_scale(scales, k / band->encoding.codec->block);
        codes[k / 2] =
            (uint8_t)(code_of(values[k], inverse) | code_of(values[k + 1], inverse) << 4);
    }
}

/* A power of two loses nothing, since the scales are floats, and then bf16 holds every weight. It
 * leaves room to take the peak to 4. */
static void set_peak(const rq_band *band, float peak) {
    enum { FURTHEST = 118 }; /* so that every scale over it is a normal f32 */
    const double exponent = peak > 0 ? floor(log2(4.0 * RQ_FP8_MAX / peak)) : 0;
    const float global = ldexpf(1, (int)fmax(fmin(exponent, FURTHEST), -FURTHEST));
    for (size_t row = 0; row < band->rows; row++)
        *rq_fp4_global(band, row) = global;
}

/* Twice an E2M1 value is a whole number from −12 to 12, which makes it a signed code of 5 bits. */
static rq_lattice lattice(rq_encoding encoding) {
    return (rq_lattice){encoding.codec->block, 5, RQ_SIGNED};
}

static rq_grid grid_at(const rq_band *band, size_t row, size_t col) {
    const float scale =
        rq_fp4_scale(rq_fp4_scales_of(band, row), col / band->encoding.codec->block);
    return (rq_grid){scale / 2, -8 * scale};
}

static const rq_rounder *steps(const rq_row_block *block) {
    static const rq_rounder own = {.fit = fit_block, .round = round_column, .refit = refit};
    static const rq_rounder *const variants[] = RQ_VARIANTS(&own, &rq_fp4_steps);
    return variants[block->isa];
}

static void fit_on_isa(const rq_row_block *block, size_t first, size_t count,
                       const rq_lanes *values, const float *weights) {
    steps(block)->fit(block, first, count, values, weights);
}

static void round_on_isa(const rq_row_block *block, size_t col, rq_lanes *values) {
    steps(block)->round(block, col, values);
}

static void refit_on_isa(const rq_row_block *block, const rq_local_loss *loss) {
    steps(block)->refit(block, loss);
}

static float largest(rq_encoding encoding) {
    (void)encoding;
    return 0x1p127f;
}

/* Once the band has the scales, rounding what the codes stand for finds them again. */
static void store(const rq_row_block *block) {
    const rq_band *band = &block->band;
    const struct format format = format_of(band);
    for (size_t first = 0, b = 0; first < band->cols; first += format.block, b++)
        for (size_t r = 0; r < band->rows; r++) {
            const float stored = block->scales[b][r], scale = stored / format.global;
            vi_store_low_bytes(rq_fp4_scale_codes(band, r) + b,
                               code_of_scale(&format, vf_splat(stored)));
            for (size_t k = first; k < first + format.block; k++)
                block->rows[r * band->cols + k] = block->codes[k][r] * scale;
        }
    rq_round(band, block->rows, block->isa);
}

#define ROUNDER(block)                                                                   \
    {                                                                                    \
        .fit_cols = (block), .round_cols = 1, .scales_per_group = 1, .largest = largest, \
        .fit = fit_on_isa, .round = round_on_isa, .refit = refit_on_isa, .store = store  \
    }

static const rq_rounder nvfp4_rounder = ROUNDER(RQ_NVFP4_BLOCK);
static const rq_rounder mxfp4_rounder = ROUNDER(RQ_MXFP4_BLOCK);
static const rq_kernels reference = {.decode = decode, .fit = fit, .round = round_span};

const rq_codec rq_nvfp4 = {
    .name = "nvfp4",
    .parts = {{".f4", RQ_U8, RQ_PER_WEIGHT, 4},
              {".s", RQ_F8_E4M3, RQ_PER_BLOCK, 1},
              {".global", RQ_F32, RQ_PER_ROW, 1}},
    .block = RQ_NVFP4_BLOCK,
    .kernels = RQ_VARIANTS(&reference, &rq_fp4),
    .rounder = &nvfp4_rounder,
    .set_peak = set_peak,
    .lattice = lattice,
    .grid = grid_at,
};

const rq_codec rq_mxfp4 = {
    .name = "mxfp4",
    .parts = {{".f4", RQ_U8, RQ_PER_WEIGHT, 4}, {".e", RQ_U8, RQ_PER_BLOCK, 1}},
    .block = RQ_MXFP4_BLOCK,
    .kernels = RQ_VARIANTS(&reference, &rq_fp4),
    .rounder = &mxfp4_rounder,
    .lattice = lattice,
    .grid = grid_at,
};
