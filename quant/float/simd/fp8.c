#include "quant/float/fp8.h"

#include "quant/simd/step.h"

static vf load_fp8(const uint8_t *codes) {
    const vf code = vf_load_fp8_over_256(codes) * 256.0f;
    return vf_if_less(vf_splat(RQ_FP8_MAX), vf_abs(code), vf_splat(NAN), code);
}

static void decode(const rq_band *band, rq_span span, float *values) {
    const uint8_t *codes = rq_fp8_codes(band, span.row);
    const float *scales = rq_fp8_scales(band, span.row);
    for (size_t k = 0; k < span.end; k += LANES)
        vf_store(values + k, load_fp8(codes + k) * scales[k / RQ_FP8_BLOCK]);
}

static void fit(const rq_band *band, const float *values, rq_method method) {
    (void)method;
    rq_fp8_fit(band, values, RQ_SIMD_ISA);
}

static vi float_to_fp8(vf value) {
    const vf magnitude = vf_min(vf_abs(value), vf_splat(RQ_FP8_MAX));
    const vi bits = (vi)magnitude - ((127 - 7) << 23);
    const vi normal = (bits + 0x7FFFF + (bits >> 20 & 1)) >> 20;
    const vi subnormal = vi_round(magnitude * 0x1p9f);
    const vf code = vf_if_less(magnitude, vf_splat(RQ_FP8_MIN_NORMAL), (vf)subnormal, (vf)normal);
    return (vi)code | ((vi)value >> 24 & 0x80);
}

static void round_run(uint8_t *to, const float *values, size_t count, float scale) {
    const float inverse = rq_inverse(scale);
    for (size_t k = 0; k < count; k += RQ_SIMD_STEP) {
        vi codes[VECTORS];
        for (size_t v = 0; v < VECTORS; v++)
            codes[v] = float_to_fp8(vf_load(values + k + v * LANES) * inverse);
        store_step_bytes(to + k, codes);
    }
}

static void round_span(const rq_band *band, rq_span span, const float *values) {
    uint8_t *codes = rq_fp8_codes(band, span.row);
    const float *scales = rq_fp8_scales(band, span.row);
    for (size_t k = 0; k < span.end; k += RQ_FP8_BLOCK)
        round_run(codes + k, values + k, rq_min(RQ_FP8_BLOCK, span.end - k), *scales++);
}

const rq_kernels RQ_SIMD(rq_fp8) = {.decode = decode, .fit = fit, .round = round_span};

static void decode_row(const rq_band *band, rq_span span, float *values) {
    const uint8_t *codes = rq_fp8_codes(band, span.row);
    const float scale = *rq_fp8_row_scale(band, span.row);
    for (size_t k = 0; k < span.end; k += LANES)
        vf_store(values + k, load_fp8(codes + k) * scale);
}

static void fit_rows(const rq_band *band, const float *values, rq_method method) {
    (void)method;
    rq_fp8_fit_rows(band, values, RQ_SIMD_ISA);
}

static void round_row(const rq_band *band, rq_span span, const float *values) {
    round_run(rq_fp8_codes(band, span.row), values, span.end, *rq_fp8_row_scale(band, span.row));
}

const rq_kernels RQ_SIMD(rq_fp8_channel) = {
    .decode = decode_row, .fit = fit_rows, .round = round_row};
