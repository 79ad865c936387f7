#include "quant/fp4/steps.h"

static void decode(const rq_band *band, rq_span span, float *values) {
    const uint8_t *codes = rq_fp4_codes(band, span.row);
    const rq_fp4_scales scales = rq_fp4_scales_of(band, span.row);
    const size_t size = band->encoding.codec->block;
    for (size_t k = 0, block = 0; k < span.end; block++) {
        const float scale = rq_fp4_scale(scales, block);
        for (const size_t end = k + size; k < end; k += LANES)
            vf_store(values + k, vf_look_up(rq_fp4_values, vi_load_nibbles(codes + k / 2)) * scale);
    }
}

/* The codes rise by 2 for each unit up to 2, by 1 up to 4, and then by a half. */
static vi code_of(vf x, float inverse) {
    const vf level = vf_nearest_fp4(vf_abs(x) * inverse), zero = vf_splat(0);
    const vf code = vf_min(vf_min(2 * level, level + 2), level * 0.5f + 4);
    return vi_round(vf_if_less(x * vf_min(code, vf_splat(1)), zero, code + 8, code));
}

static void round_span(const rq_band *band, rq_span span, const float *values) {
    uint8_t *codes = rq_fp4_codes(band, span.row);
    const rq_fp4_scales scales = rq_fp4_scales_of(band, span.row);
    const size_t size = band->encoding.codec->block;
    for (size_t k = 0, block = 0; k < span.end; block++) {
        const float inverse = 1 / rq_fp4_scale(scales, block);
        for (const size_t end = k + size; k < end; k += LANES)
            vi_store_nibbles(codes + k / 2, code_of(vf_load(values + k), inverse));
    }
}

const rq_kernels RQ_SIMD(rq_fp4) = {.decode = decode, .fit = fit, .round = round_span};
const rq_rounder RQ_SIMD(rq_fp4_steps) = {.fit = fit_block, .round = round_column, .refit = refit};
