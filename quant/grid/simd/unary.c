#include "quant/grid/unary.h"

#include "quant/grid/simd/scale.h"
#include "quant/simd/step.h"

/* The signs are taken in whole bytes. */
enum { STEP = LANES < 8 ? 8 : LANES };

static void decode(const rq_band *band, rq_span span, float *values) {
    const uint8_t *magnitudes = rq_unary_magnitudes(band, span.row);
    const uint8_t *signs = rq_unary_signs(band, span.row);
    const float scale = *rq_unary_scale(band, span.row);
    for (size_t k = 0; k < span.end; k += STEP) {
        unsigned negative = 0;
        memcpy(&negative, signs + k / 8, STEP / 8);
        for (size_t i = 0; i < STEP; i += LANES) {
            const vf magnitude = vf_from_int(vi_load_u8(magnitudes + k + i)) * scale;
            vf_store(values + k + i, vf_negate_lanes(magnitude, negative >> i));
        }
    }
}

float RQ_SIMD(rq_unary_misses)(const float *x, size_t size, float inverse, float largest) {
    vf totals[RQ_UNARY_SUMS / LANES] = {0};
    for (size_t k = 0; k < size; k += RQ_UNARY_SUMS)
        for (size_t i = 0; i < RQ_COUNT(totals); i++) {
            const vf steps = vf_abs(vf_load(x + k + i * LANES)) * inverse;
            const vf miss = steps - vf_round(vf_min(steps, vf_splat(largest)));
            totals[i] = vf_fma(miss, miss, totals[i]);
        }
    for (size_t half = RQ_COUNT(totals) / 2; half; half /= 2)
        for (size_t i = 0; i < half; i++)
            totals[i] += totals[i + half];
    float sums[LANES];
    vf_store(sums, totals[0]);
    UNROLLED (level, (size_t)__builtin_ctz(LANES)) {
        const size_t half = LANES / 2 >> level;
        UNROLLED (i, half)
            sums[i] += sums[i + half];
    }
    return sums[0];
}

static void fit(const rq_band *band, const float *values, rq_method method) {
    rq_unary_fit(band, values, method, RQ_SIMD_ISA);
}

static void round_span(const rq_band *band, rq_span span, const float *values) {
    uint8_t *magnitudes = rq_unary_magnitudes(band, span.row);
    uint8_t *signs = rq_unary_signs(band, span.row);
    const float inverse = rq_inverse(*rq_unary_scale(band, span.row));
    const float largest = (float)band->encoding.option;
    for (size_t k = 0; k < span.end; k += RQ_SIMD_STEP) {
        uint32_t negative = 0;
        vi codes[VECTORS];
        for (size_t v = 0; v < VECTORS; v++) {
            const vf x = vf_load(values + k + v * LANES);
            const vf code = vf_nearest_code(x * inverse, -largest, largest);
            negative |= vf_negative_lanes(code) << v * LANES;
            codes[v] = vi_round(vf_abs(code));
        }
        store_step_bytes(magnitudes + k, codes);
        memcpy(signs + k / 8, &negative, sizeof negative);
    }
}

const rq_kernels RQ_SIMD(rq_unary) = {.decode = decode, .fit = fit, .round = round_span};
