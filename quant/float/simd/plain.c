#include "quant/float/plain.h"

#include "base/simd/vector.h"

static void decode(const rq_band *band, rq_span span, float *values) {
    const size_t first = span.row * band->cols;
    const uint16_t *halves = band->parts[0];
    switch (band->encoding.option) {
    case RQ_F32:
        memcpy(values, (const float *)band->parts[0] + first, span.end * sizeof *values);
        break;
    case RQ_F16:
        for (size_t k = 0; k < span.end; k += LANES)
            vf_store(values + k, vf_load_f16(halves + first + k));
        break;
    case RQ_BF16:
        for (size_t k = 0; k < span.end; k += LANES)
            vf_store(values + k, vf_load_bf16(halves + first + k));
        break;
    default:
        rq_plain_reference.decode(band, span, values);
    }
}

static void round_span(const rq_band *band, rq_span span, const float *values) {
    if (band->encoding.option != RQ_F16) {
        rq_plain_reference.round(band, span, values);
        return;
    }
    uint16_t *halves = (uint16_t *)band->parts[0] + span.row * band->cols;
    for (size_t k = 0; k < span.end; k += LANES)
        vf_store_f16(halves + k, vf_load(values + k));
}

const rq_kernels RQ_SIMD(rq_plain) = {.decode = decode, .round = round_span};
