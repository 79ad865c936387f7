/* The bit fields and the tables that GGUF's types share. */
#pragma once

#include "quant/gguf/gguf.h"

/* levels.c */
extern const int8_t rq_iq4_levels[16], rq_doubled_e2m1[16];

/* codebooks.c. An entry is 8 digits of 2 bits or, for IQ3, 4 digits of 3, lowest first. */
extern const uint16_t rq_iq1_codebook[2048], rq_iq2_xxs_codebook[256], rq_iq2_xs_codebook[512],
    rq_iq2_s_codebook[1024], rq_iq3_xxs_codebook[256], rq_iq3_s_codebook[512];

static inline unsigned rq_u16_at(const uint8_t *bytes) {
    return bytes[0] | (unsigned)bytes[1] << 8;
}

static inline uint32_t rq_u32_at(const uint8_t *bytes) {
    return rq_u16_at(bytes) | rq_u16_at(bytes + 2) << 16;
}

static inline float rq_f16_at(const uint8_t *bytes) {
    return rq_f16_to_float((uint16_t)rq_u16_at(bytes));
}

/* Field `index` of a stream of fields of 1, 2 or 4 bits, lowest first. */
static inline int rq_field(const uint8_t *bytes, unsigned bits, size_t index) {
    return bytes[index * bits / 8] >> index * bits % 8 & ((1 << bits) - 1);
}

/* Sets `count` codes to fields of `bits` bits, plus `bias`. GGUF lays them out in planes: a run
 * of `run` bytes holds consecutive codes in its lowest bits, the next `run` codes above those, and
 * so on. Unrolled, each plane is a few vector instructions. */
static inline void rq_unpack_planes(int8_t *restrict codes, const uint8_t *restrict bytes,
                                    size_t count, unsigned bits, size_t run, int bias) {
    for (const int8_t *end = codes + count; codes < end; bytes += run)
#pragma GCC unroll 8
        for (unsigned shift = 0; shift < 8; shift += bits, codes += run)
#pragma GCC unroll 1
            for (size_t i = 0; i < run; i++)
                codes[i] = (int8_t)((bytes[i] >> shift & ((1 << bits) - 1)) + bias);
}

/* The reverse, for the `bits` bits of each code from bit `from` up. */
static inline void rq_pack_planes(uint8_t *restrict bytes, const uint8_t *restrict codes,
                                  size_t count, unsigned bits, size_t run, unsigned from) {
    memset(bytes, 0, count * bits / 8);
    for (const uint8_t *end = codes + count; codes < end; bytes += run)
#pragma GCC unroll 8
        for (unsigned shift = 0; shift < 8; shift += bits, codes += run)
#pragma GCC unroll 1
            for (size_t i = 0; i < run; i++)
                bytes[i] |= (uint8_t)((codes[i] >> from & ((1 << bits) - 1)) << shift);
}

/* Gives the byte after it. */
static inline uint8_t *rq_put_f16(uint8_t *bytes, float value) {
    const uint16_t half = rq_float_to_f16(value);
    memcpy(bytes, &half, sizeof half);
    return bytes + sizeof half;
}

/* The low bits of 32 codes, in two planes. */
static inline void rq_put_nibbles(uint8_t *restrict bytes, const uint8_t *restrict codes) {
    for (size_t i = 0; i < 16; i++)
        bytes[i] = (uint8_t)((codes[i] & 15) | codes[16 + i] << 4);
}
