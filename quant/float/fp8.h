/* fp8: a weight is an E4M3 float times the f32 scale of its 128 × 128 block, or in fp8:channel of
 * its row. */
#pragma once

#include "quant/codec.h"

enum { RQ_FP8_BLOCK = 128 };
#define RQ_FP8_MAX 448.0f
#define RQ_FP8_MIN_NORMAL 0x1p-6f

static inline float rq_fp8_to_float(uint8_t code) {
    const unsigned magnitude = code & 0x7F;
    if (magnitude == 0x7F)
        return NAN;
    const float value = magnitude < 8 ? (float)magnitude * 0x1p-9f
                                      : rq_bits_float((magnitude << 20) + ((127 - 7) << 23));
    return code & 0x80 ? -value : value;
}

static inline uint8_t rq_float_to_fp8(float value) {
    const uint32_t sign = rq_float_bits(value) >> 24 & 0x80;
    const float magnitude = fminf(fabsf(value), RQ_FP8_MAX);
    if (magnitude < RQ_FP8_MIN_NORMAL)
        return (uint8_t)(sign | (uint32_t)rintf(magnitude * 0x1p9f));
    const uint32_t bits = rq_float_bits(magnitude) - ((127 - 7) << 23);
    return (uint8_t)(sign | (bits + 0x7FFFF + (bits >> 20 & 1)) >> 20);
}

/* The value of that code, by adding a number whose last digit is worth one step. */
static inline float rq_nearest_fp8(float value) {
    const float size = fabsf(value), x = size < RQ_FP8_MAX ? size : RQ_FP8_MAX;
    const float normal = x > RQ_FP8_MIN_NORMAL ? x : RQ_FP8_MIN_NORMAL;
    const float large = rq_bits_float(rq_float_bits(normal) & 0x7F800000) * 0x1p20f;
    return copysignf(x + large - large, value);
}

static inline float rq_e8m0_to_float(uint8_t code) {
    return code == 0xFF ? NAN : code ? rq_bits_float((uint32_t)code << 23) : 0x1p-127f;
}

static inline uint8_t *rq_fp8_codes(const rq_band *band, size_t row) {
    return (uint8_t *)band->parts[0] + row * band->cols;
}

static inline float *rq_fp8_scales(const rq_band *band, size_t row) {
    const size_t block_row = (band->first_row % RQ_FP8_BLOCK + row) / RQ_FP8_BLOCK;
    return (float *)band->parts[1] + block_row * rq_ceil_div(band->cols, RQ_FP8_BLOCK);
}

static inline float *rq_fp8_row_scale(const rq_band *band, size_t row) {
    return (float *)band->parts[1] + row;
}

void rq_fp8_fit(const rq_band *band, const float *values, rq_isa isa);
void rq_fp8_fit_rows(const rq_band *band, const float *values, rq_isa isa);
RQ_DECLARE_SIMD(extern const rq_kernels, rq_fp8_channel);
RQ_DECLARE_SIMD(extern const rq_kernels, rq_fp8);
