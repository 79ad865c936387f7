#include "quant/plain.h"

static float value_at(const void *data, rq_dtype dtype, size_t i) {
    /* clang-format off */
    switch (dtype) {
    case RQ_F32:  return ((const float *)data)[i];
    case RQ_F16:  return rq_f16_to_float(((const uint16_t *)data)[i]);
    case RQ_BF16: return rq_bf16_to_float(((const uint16_t *)data)[i]);
    case RQ_F64:  return (float)((const double *)data)[i];
    case RQ_I8:   return ((const int8_t *)data)[i];
    case RQ_U16:  return ((const uint16_t *)data)[i];
    case RQ_I16:  return ((const int16_t *)data)[i];
    case RQ_U32:  return (float)((const uint32_t *)data)[i];
    case RQ_I32:  return (float)((const int32_t *)data)[i];
    case RQ_U64:  return (float)((const uint64_t *)data)[i];
    case RQ_I64:  return (float)((const int64_t *)data)[i];
    case RQ_C64:  return ((const float *)data)[2 * i]; /* the real part */
    default:      return ((const uint8_t *)data)[i];
    }
    /* clang-format on */
}

static void decode(const rq_band *band, rq_span span, float *values) {
    for (size_t k = span.begin; k < span.end; k++)
        values[k] = value_at(band->parts[0], band->encoding.option, span.row * band->cols + k);
}

static void round_span(const rq_band *band, rq_span span, const float *values) {
    const rq_dtype dtype = band->encoding.option;
    for (size_t k = span.begin; k < span.end; k++) {
        const size_t i = span.row * band->cols + k;
        if (dtype == RQ_F32)
            ((float *)band->parts[0])[i] = values[k];
        else
            ((uint16_t *)band->parts[0])[i] =
                dtype == RQ_F16 ? rq_float_to_f16(values[k]) : rq_float_to_bf16(values[k]);
    }
}

const rq_kernels rq_plain_reference = {.decode = decode, .round = round_span};

const rq_codec rq_plain = {
    .name = "plain",
    .kernels = RQ_VARIANTS(&rq_plain_reference, &rq_plain),
};
