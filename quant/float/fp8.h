/* fp8: a weight is an E4M3 float times the f32 scale of its 128 × 128 block. */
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

static inline uint8_t *rq_fp8_codes(const rq_band *band, size_t row) {
    return (uint8_t *)band->parts[0] + row * band->cols;
}

static inline float *rq_fp8_scales(const rq_band *band, size_t row) {
    const size_t block_row = (band->first_row % RQ_FP8_BLOCK + row) / RQ_FP8_BLOCK;
    return (float *)band->parts[1] + block_row * rq_ceil_div(band->cols, RQ_FP8_BLOCK);
}

void rq_fp8_fit(const rq_band *band, const float *values, rq_isa isa);
RQ_DECLARE_SIMD(extern const rq_kernels, rq_fp8);
