/* 16-bit floats in plain C. Narrowing rounds to nearest even, as the hardware does. */
#pragma once

#include <math.h>
#include <stdint.h>
#include <string.h>

#define RQ_F16_MAX 65504.0f
#define RQ_F16_MIN_NORMAL 0x1p-14f
#define RQ_F16_MIN_SUBNORMAL 0x1p-24f

static inline uint32_t rq_float_bits(float value) {
    uint32_t bits;
    memcpy(&bits, &value, sizeof bits);
    return bits;
}

static inline float rq_bits_float(uint32_t bits) {
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

static inline float rq_bf16_to_float(uint16_t half) {
    return rq_bits_float((uint32_t)half << 16);
}

static inline uint16_t rq_float_to_bf16(float value) {
    const uint32_t bits = rq_float_bits(value);
    if (isnan(value))
        return (uint16_t)(bits >> 16 | 0x40);
    return (uint16_t)((bits + 0x7FFF + (bits >> 16 & 1)) >> 16);
}

static inline float rq_f16_to_float(uint16_t half) {
    const uint32_t sign = (uint32_t)(half & 0x8000) << 16, magnitude = half & 0x7FFF;
    if (magnitude < 0x400)
        return rq_bits_float(sign | rq_float_bits((float)magnitude * RQ_F16_MIN_SUBNORMAL));
    if (magnitude < 0x7C00)
        return rq_bits_float(sign | ((magnitude << 13) + ((127 - 15) << 23)));
    const uint32_t quiet = magnitude > 0x7C00 ? 0x400000 : 0;
    return rq_bits_float(sign | 0x7F800000 | quiet | magnitude << 13);
}

static inline uint16_t rq_float_to_f16(float value) {
    const uint32_t sign = rq_float_bits(value) >> 16 & 0x8000;
    const float magnitude = fabsf(value);
    if (isnan(value))
        return (uint16_t)(sign | 0x7E00);
    if (magnitude >= 65520.0f)
        return (uint16_t)(sign | 0x7C00);
    if (magnitude < RQ_F16_MIN_NORMAL)
        return (uint16_t)(sign | (uint32_t)rintf(magnitude / RQ_F16_MIN_SUBNORMAL));
    const uint32_t bits = rq_float_bits(magnitude) - ((127 - 15) << 23);
    return (uint16_t)(sign | (bits + 0xFFF + (bits >> 13 & 1)) >> 13);
}

/* The nearest value that f16 holds. */
static inline float rq_round_to_f16(float value) {
    return rq_f16_to_float(rq_float_to_f16(value));
}
