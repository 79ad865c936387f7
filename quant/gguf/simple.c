/* The types with one f16 scale d for the whole block, and perhaps an f16 offset m. */
#include "quant/gguf/unpack.h"

/* d, 128 signs */
void rq_unpack_q1_0(const uint8_t *restrict bytes, rq_gguf_block *restrict block) {
    block->scales[0] = rq_f16_at(bytes);
    for (size_t i = 0; i < 128; i++)
        block->codes[i] = (int8_t)(2 * rq_field(bytes + 2, 1, i) - 1);
}

/* d, 64 codes */
void rq_unpack_q2_0(const uint8_t *restrict bytes, rq_gguf_block *restrict block) {
    block->scales[0] = rq_f16_at(bytes);
    for (size_t i = 0; i < 64; i++)
        block->codes[i] = (int8_t)(rq_field(bytes + 2, 2, i) - 1);
}

/* d, 32 nibbles */
void rq_unpack_q4_0(const uint8_t *restrict bytes, rq_gguf_block *restrict block) {
    block->scales[0] = rq_f16_at(bytes);
    rq_unpack_planes(block->codes, bytes + 2, 32, 4, 16, -8);
}

/* d, m, 32 nibbles */
void rq_unpack_q4_1(const uint8_t *restrict bytes, rq_gguf_block *restrict block) {
    block->scales[0] = rq_f16_at(bytes);
    block->offsets[0] = rq_f16_at(bytes + 2);
    rq_unpack_planes(block->codes, bytes + 4, 32, 4, 16, 0);
}

/* 32 fifth bits, 32 nibbles */
static inline void unpack_five_bits(int8_t *restrict codes, const uint8_t *bytes, int bias) {
    /* A table, since SSE2 cannot shift each lane by its own amount. */
    static const uint16_t masks[16] = {1,   2,   4,    8,    16,   32,   64,    128,
                                       256, 512, 1024, 2048, 4096, 8192, 16384, 32768};
    const uint16_t first = (uint16_t)rq_u16_at(bytes), second = (uint16_t)rq_u16_at(bytes + 2);
#pragma GCC unroll 1
    for (size_t i = 0; i < 16; i++) {
        codes[i] = (int8_t)((bytes[4 + i] & 15) + (first & masks[i] ? 16 : 0) + bias);
        codes[16 + i] = (int8_t)((bytes[4 + i] >> 4) + (second & masks[i] ? 16 : 0) + bias);
    }
}

void rq_unpack_q5_0(const uint8_t *restrict bytes, rq_gguf_block *restrict block) {
    block->scales[0] = rq_f16_at(bytes);
    unpack_five_bits(block->codes, bytes + 2, -16);
}

void rq_unpack_q5_1(const uint8_t *restrict bytes, rq_gguf_block *restrict block) {
    block->scales[0] = rq_f16_at(bytes);
    block->offsets[0] = rq_f16_at(bytes + 2);
    unpack_five_bits(block->codes, bytes + 4, 0);
}

/* d, 32 codes */
void rq_unpack_q8_0(const uint8_t *restrict bytes, rq_gguf_block *restrict block) {
    block->scales[0] = rq_f16_at(bytes);
    memcpy(block->codes, bytes + 2, 32);
}

/* d, a sum that only products use, 32 codes */
void rq_unpack_q8_1(const uint8_t *restrict bytes, rq_gguf_block *restrict block) {
    block->scales[0] = rq_f16_at(bytes);
    memcpy(block->codes, bytes + 4, 32);
}

/* A byte is a fraction of 256, whose digits in base 3 are codes `run` apart. */
static inline void unpack_trits(int8_t *restrict codes, const uint8_t *bytes, size_t run,
                                size_t digits) {
    for (size_t digit = 0, power = 1; digit < digits; digit++, power *= 3)
        for (size_t i = 0; i < run; i++)
            codes[digit * run + i] = (int8_t)(((uint8_t)(bytes[i] * power) * 3 >> 8) - 1);
}

/* runs of 32, 16 and 4 bytes, d */
void rq_unpack_tq1_0(const uint8_t *restrict bytes, rq_gguf_block *restrict block) {
    unpack_trits(block->codes, bytes, 32, 5);
    unpack_trits(block->codes + 160, bytes + 32, 16, 5);
    unpack_trits(block->codes + 240, bytes + 48, 4, 4);
    block->scales[0] = rq_f16_at(bytes + 52);
}

/* 256 codes, d */
void rq_unpack_tq2_0(const uint8_t *restrict bytes, rq_gguf_block *restrict block) {
    rq_unpack_planes(block->codes, bytes, 256, 2, 32, -1);
    block->scales[0] = rq_f16_at(bytes + 64);
}
