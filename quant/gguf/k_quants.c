/* K-quants: 256 values, in groups whose scales are small multiples of an f16 d, and whose offsets
 * are small multiples of an f16 −dmin. */
#include "quant/gguf/bits.h"

/* Adds the codes' upper bits, which are stored apart from the `low_bits` below them. */
static inline void add_high_bits(int8_t *restrict codes, const uint8_t *bytes, unsigned bits,
                                 unsigned low_bits) {
    int8_t high[256];
    rq_unpack_planes(high, bytes, 256, bits, 32, 0);
    for (size_t i = 0; i < 256; i++)
        codes[i] = (int8_t)(codes[i] + (high[i] << low_bits));
}

/* 16 nibble pairs of scale and offset, 256 codes, d, dmin */
static void unpack_q2_k(const uint8_t *restrict bytes, rq_gguf_block *restrict block) {
    const float d = rq_f16_at(bytes + 80), dmin = rq_f16_at(bytes + 82);
    for (size_t group = 0; group < 16; group++) {
        block->scales[group] = d * (float)(bytes[group] & 15);
        block->offsets[group] = -(dmin * (float)(bytes[group] >> 4));
    }
    rq_unpack_planes(block->codes, bytes + 16, 256, 2, 32, 0);
}

const rq_codec rq_q2_k = {
    RQ_GGUF_TYPE("Q2_K", 256, 84, .id = 10, .file_type = 10, .unpack = unpack_q2_k,
                 .lattice = {16, 0, RQ_OFFSET}),
    .kernels = RQ_GGUF_DECODERS,
};

/* 256 third bits, 256 bit pairs, the nibbles and then the top bits of 16 scales, d */
static void unpack_q3_k(const uint8_t *restrict bytes, rq_gguf_block *restrict block) {
    int8_t low[16], high[16];
    rq_unpack_planes(low, bytes + 96, 16, 4, 8, -32);
    rq_unpack_planes(high, bytes + 104, 16, 2, 4, 0);
    const float d = rq_f16_at(bytes + 108);
    for (size_t group = 0; group < 16; group++)
        block->scales[group] = d * (float)(low[group] + 16 * high[group]);
    rq_unpack_planes(block->codes, bytes + 32, 256, 2, 32, -4);
    add_high_bits(block->codes, bytes, 1, 2);
}

const rq_codec rq_q3_k = {
    RQ_GGUF_TYPE("Q3_K", 256, 110, .id = 11, .file_type = 12, .unpack = unpack_q3_k,
                 .lattice = {16, 0, RQ_SIGNED}),
    .kernels = RQ_GGUF_DECODERS,
};

/* d, dmin, then 8 scales and 8 offsets of 6 bits. The first four of each have a byte, whose spare
 * bits top up the nibbles of the last four. */
static inline void unpack_six_bit_grids(const uint8_t *bytes, rq_gguf_block *restrict block) {
    const float d = rq_f16_at(bytes), dmin = rq_f16_at(bytes + 2);
    for (size_t i = 0; i < 4; i++) {
        const int scale = bytes[4 + i], offset = bytes[8 + i], nibbles = bytes[12 + i];
        block->scales[i] = d * (float)(scale & 63);
        block->offsets[i] = -(dmin * (float)(offset & 63));
        block->scales[4 + i] = d * (float)(scale >> 6 << 4 | (nibbles & 15));
        block->offsets[4 + i] = -(dmin * (float)(offset >> 6 << 4 | nibbles >> 4));
    }
}

/* the grids, 256 nibbles */
static void unpack_q4_k(const uint8_t *restrict bytes, rq_gguf_block *restrict block) {
    unpack_six_bit_grids(bytes, block);
    rq_unpack_planes(block->codes, bytes + 16, 256, 4, 32, 0);
}

const rq_codec rq_q4_k = {
    RQ_GGUF_TYPE("Q4_K", 256, 144, .id = 12, .file_type = 15, .unpack = unpack_q4_k,
                 .lattice = {32, 0, RQ_OFFSET}),
    .kernels = RQ_GGUF_DECODERS,
};

/* the grids, 256 fifth bits, 256 nibbles */
static void unpack_q5_k(const uint8_t *restrict bytes, rq_gguf_block *restrict block) {
    unpack_six_bit_grids(bytes, block);
    rq_unpack_planes(block->codes, bytes + 48, 256, 4, 32, 0);
    add_high_bits(block->codes, bytes + 16, 1, 4);
}

const rq_codec rq_q5_k = {
    RQ_GGUF_TYPE("Q5_K", 256, 176, .id = 13, .file_type = 17, .unpack = unpack_q5_k,
                 .lattice = {32, 0, RQ_OFFSET}),
    .kernels = RQ_GGUF_DECODERS,
};

/* 256 nibbles, 256 top bit pairs, 16 signed scales, d */
static void unpack_q6_k(const uint8_t *restrict bytes, rq_gguf_block *restrict block) {
    const float d = rq_f16_at(bytes + 208);
    for (size_t group = 0; group < 16; group++)
        block->scales[group] = d * (float)(int8_t)bytes[192 + group];
    rq_unpack_planes(block->codes, bytes, 256, 4, 64, -32);
    add_high_bits(block->codes, bytes + 128, 2, 4);
}

const rq_codec rq_q6_k = {
    RQ_GGUF_TYPE("Q6_K", 256, 210, .id = 14, .file_type = 18, .unpack = unpack_q6_k,
                 .lattice = {16, 0, RQ_SIGNED}),
    .kernels = RQ_GGUF_DECODERS,
};

/* d as f32, 256 codes, sums that only products use */
static void unpack_q8_k(const uint8_t *restrict bytes, rq_gguf_block *restrict block) {
    block->scales[0] = rq_bits_float(rq_u32_at(bytes));
    memcpy(block->codes, bytes + 4, 256);
}

const rq_codec rq_q8_k = {
    RQ_GGUF_TYPE("Q8_K", 256, 292, .id = 15, .unpack = unpack_q8_k, .lattice = {256, 0, RQ_SIGNED}),
    .kernels = RQ_GGUF_DECODERS,
};
