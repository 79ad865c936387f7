#include "quant/float/fp8.h"

#include <float.h>

#include "quant/stats.h"

static void decode(const rq_band *band, rq_span span, float *values) {
    const uint8_t *codes = rq_fp8_codes(band, span.row);
    const float *scales = rq_fp8_scales(band, span.row);
    for (size_t k = span.begin; k < span.end; k++)
        values[k] = rq_fp8_to_float(codes[k]) * scales[k / RQ_FP8_BLOCK];
}

/* A float code's relative error is the same at any scale, so there is nothing to search for:
 * both methods give the block's extreme the largest code. */
void rq_fp8_fit(const rq_band *band, const float *values, rq_isa isa) {
    const size_t cols = band->cols;
    for (size_t top = 0; top < band->rows; top += RQ_FP8_BLOCK)
        for (size_t k = 0; k < cols; k += RQ_FP8_BLOCK) {
            float peak = 0;
            for (size_t row = top; row < rq_min(top + RQ_FP8_BLOCK, band->rows); row++)
                peak = fmaxf(peak,
                             rq_peak(values + row * cols + k, rq_min(RQ_FP8_BLOCK, cols - k), isa));
            rq_fp8_scales(band, top)[k / RQ_FP8_BLOCK] = fmaxf(peak / RQ_FP8_MAX, FLT_MIN);
        }
}

static void fit(const rq_band *band, const float *values, rq_method method) {
    (void)method;
    rq_fp8_fit(band, values, RQ_ISA_SCALAR);
}

static void round_span(const rq_band *band, rq_span span, const float *values) {
    uint8_t *codes = rq_fp8_codes(band, span.row);
    const float *scales = rq_fp8_scales(band, span.row);
    for (size_t k = span.begin; k < span.end; k++)
        codes[k] = rq_float_to_fp8(values[k] * rq_inverse(scales[k / RQ_FP8_BLOCK]));
}

static const rq_kernels reference = {.decode = decode, .fit = fit, .round = round_span};

const rq_codec rq_fp8 = {
    .name = "fp8",
    .parts = {{".f8", RQ_F8_E4M3, RQ_PER_WEIGHT, 8},
              {".scale_inv", RQ_F32, RQ_PER_TILE, RQ_FP8_BLOCK}},
    .kernels = RQ_VARIANTS(&reference, &rq_fp8),
};
