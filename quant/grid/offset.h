/* int2 to int6, and int8:offset: a weight is q · s + m, with an unsigned code q, and an f16 scale s
 * and offset m for each group of a row. A row's codes are a little-endian stream of bits. */
#pragma once

#include "quant/codec.h"

/* The grids that `search` starts from: how far each end moves in, in steps of the plain grid. */
static const struct {
    float low, high;
} rq_offset_trials[] = {{0, 0}, {0, 0.525f}, {0.525f, 0}, {0.525f, 0.525f}};

static inline unsigned rq_offset_bits(const rq_band *band) {
    return band->encoding.codec->parts[0].size;
}

static inline float rq_offset_top(const rq_band *band) {
    return (float)((1U << rq_offset_bits(band)) - 1);
}

static inline uint8_t *rq_offset_codes(const rq_band *band, size_t row) {
    return (uint8_t *)band->parts[0] + row * rq_ceil_div(band->cols * rq_offset_bits(band), 8);
}

/* Each group's scale, then its offset. */
static inline uint16_t *rq_offset_grids(const rq_band *band, size_t row) {
    return (uint16_t *)band->parts[1] + row * rq_group_count(band) * 2;
}

/* Eight codes, from the `bits` bytes that they take in the stream to a byte each: the word is
 * halved three times. */
static inline uint64_t rq_spread_codes(uint64_t word, unsigned bits) {
    const uint64_t fours = (1ULL << 4 * bits) - 1;
    const uint64_t twos = ((1ULL << 2 * bits) - 1) * 0x0000000100000001;
    const uint64_t ones = ((1ULL << bits) - 1) * 0x0001000100010001;
    word = (word & fours) | (word >> 4 * bits & fours) << 32;
    word = (word & twos) | (word >> 2 * bits & twos) << 16;
    return (word & ones) | (word >> bits & ones) << 8;
}

/* The reverse. */
static inline uint64_t rq_gather_codes(uint64_t word, unsigned bits) {
    word = (word & 0x00FF00FF00FF00FF) | (word >> 8 & 0x00FF00FF00FF00FF) << bits;
    word = (word & 0x0000FFFF0000FFFF) | (word >> 16 & 0x0000FFFF0000FFFF) << 2 * bits;
    return (word & 0xFFFFFFFF) | word >> 32 << 4 * bits;
}

/* 32 codes, a byte each. */
static inline void rq_spread_block(uint8_t codes[32], const uint8_t *stream, unsigned bits) {
    for (size_t i = 0; i < 4; i++) {
        /* The later words are read from further back, so as to stay within the block. */
        const size_t back =
            i * bits + 8 <= 4 * (size_t)bits ? 0 : (i * bits + 8) - 4 * (size_t)bits;
        uint64_t word;
        memcpy(&word, stream + i * bits - back, sizeof word);
        word = rq_spread_codes(word >> 8 * back, bits);
        memcpy(codes + 8 * i, &word, sizeof word);
    }
}

RQ_DECLARE_SIMD(extern const rq_kernels, rq_offset);

/* For the codecs that only choose their grids otherwise. */
typedef void rq_span_decoder(const rq_band *band, rq_span span, float *values);
typedef void rq_span_rounder(const rq_band *band, rq_span span, const float *values);
rq_span_decoder rq_offset_decode;
rq_span_rounder rq_offset_round;
RQ_DECLARE_SIMD(rq_span_decoder, rq_offset_decode);
RQ_DECLARE_SIMD(rq_span_rounder, rq_offset_round);
rq_grid rq_offset_grid(const rq_band *band, size_t row, size_t col);
void rq_offset_set_grid(const rq_band *band, size_t row, size_t col, rq_grid grid);
