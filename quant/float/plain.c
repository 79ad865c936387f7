#include "quant/float/plain.h"

#include "quant/float/fp8.h"

/* These have no infinity, and their one NaN takes the place of −0. */
static float fnuz_to_float(uint8_t code, int mantissa_bits) {
    const int unit = 1 << mantissa_bits, exponent = (code & 0x7F) / unit, bias = 64 / unit;
    const float value = ldexpf((float)(code % unit + (exponent ? unit : 0)),
                               (exponent ? exponent : 1) - bias - mantissa_bits);
    return code == 0x80 ? NAN : code & 0x80 ? -value : value;
}

static float byte_value(uint8_t byte, rq_dtype dtype) {
    /* clang-format off */
    switch (dtype) {
    case RQ_F8_E4M3:     return rq_fp8_to_float(byte);
    case RQ_F8_E5M2:     return rq_f16_to_float((uint16_t)(byte << 8));
    case RQ_F8_E8M0:     return rq_e8m0_to_float((uint8_t)byte);
    case RQ_F8_E4M3FNUZ: return fnuz_to_float(byte, 3);
    case RQ_F8_E5M2FNUZ: return fnuz_to_float(byte, 2);
    default:             return byte;
    }
    /* clang-format on */
}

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
    default:      return byte_value(((const uint8_t *)data)[i], dtype);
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
    .option_kind = RQ_DTYPE_OPTION,
    .offers = {[RQ_FOR_ADVICE] = {2, {RQ_BF16, RQ_F16}}},
    .kernels = RQ_VARIANTS(&rq_plain_reference, &rq_plain),
};
