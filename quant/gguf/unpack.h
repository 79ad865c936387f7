/* The unpackers of each family, and the bit fields that they share. */
#pragma once

#include "quant/gguf/gguf.h"

/* simple.c */
rq_gguf_unpacker rq_unpack_q1_0, rq_unpack_q2_0, rq_unpack_q4_0, rq_unpack_q4_1, rq_unpack_q5_0,
    rq_unpack_q5_1, rq_unpack_q8_0, rq_unpack_q8_1, rq_unpack_tq1_0, rq_unpack_tq2_0;
/* k_quants.c */
rq_gguf_unpacker rq_unpack_q2_k, rq_unpack_q3_k, rq_unpack_q4_k, rq_unpack_q5_k, rq_unpack_q6_k,
    rq_unpack_q8_k;
/* levels.c */
rq_gguf_unpacker rq_unpack_iq4_nl, rq_unpack_iq4_xs, rq_unpack_mxfp4, rq_unpack_nvfp4;
extern const int8_t rq_iq4_levels[16], rq_doubled_e2m1[16];
/* i_quants.c */
rq_gguf_unpacker rq_unpack_iq1_s, rq_unpack_iq1_m, rq_unpack_iq2_xxs, rq_unpack_iq2_xs,
    rq_unpack_iq2_s, rq_unpack_iq3_xxs, rq_unpack_iq3_s;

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
