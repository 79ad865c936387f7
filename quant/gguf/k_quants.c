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

static void pack_q2_k(const rq_gguf_fields *restrict fields, uint8_t *restrict bytes) {
    for (size_t group = 0; group < 16; group++)
        bytes[group] = (uint8_t)(fields->multiples[group] | fields->mins[group] << 4);
    rq_pack_planes(bytes + 16, fields->codes, 256, 2, 32, 0);
    rq_put_f16(rq_put_f16(bytes + 80, fields->d), fields->dmin);
}

const rq_codec rq_q2_k = {
    RQ_GGUF_TYPE("Q2_K", 256, 84, .id = 10, .file_type = 10, .unpack = unpack_q2_k,
                 .lattice = {16, 0, RQ_OFFSET}, .pack = pack_q2_k, .levels = 4,
                 .highest_multiple = 15, .d_at = 80),
    RQ_GGUF_WRITABLE(256),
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

static void pack_q3_k(const rq_gguf_fields *restrict fields, uint8_t *restrict bytes) {
    uint8_t raised[16];
    for (size_t group = 0; group < 16; group++)
        raised[group] = (uint8_t)(fields->multiples[group] + 32);
    rq_pack_planes(bytes, fields->codes, 256, 1, 32, 2);
    rq_pack_planes(bytes + 32, fields->codes, 256, 2, 32, 0);
    rq_pack_planes(bytes + 96, raised, 16, 4, 8, 0);
    rq_pack_planes(bytes + 104, raised, 16, 2, 4, 4);
    rq_put_f16(bytes + 108, fields->d);
}

const rq_codec rq_q3_k = {
    RQ_GGUF_TYPE("Q3_K", 256, 110, .id = 11, .file_type = 12, .unpack = unpack_q3_k,
                 .lattice = {16, 0, RQ_SIGNED}, .pack = pack_q3_k, .levels = 8,
                 .lowest_multiple = -32, .highest_multiple = 31, .d_at = 108),
    RQ_GGUF_WRITABLE(256),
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

static inline void pack_six_bit_grids(const rq_gguf_fields *fields, uint8_t *restrict bytes) {
    const int8_t *multiples = fields->multiples, *mins = fields->mins;
    rq_put_f16(rq_put_f16(bytes, fields->d), fields->dmin);
    for (size_t i = 0; i < 4; i++) {
        bytes[4 + i] = (uint8_t)(multiples[i] | multiples[4 + i] >> 4 << 6);
        bytes[8 + i] = (uint8_t)(mins[i] | mins[4 + i] >> 4 << 6);
        bytes[12 + i] = (uint8_t)((multiples[4 + i] & 15) | mins[4 + i] << 4);
    }
}

/* the grids, 256 nibbles */
static void unpack_q4_k(const uint8_t *restrict bytes, rq_gguf_block *restrict block) {
    unpack_six_bit_grids(bytes, block);
    rq_unpack_planes(block->codes, bytes + 16, 256, 4, 32, 0);
}

static void pack_q4_k(const rq_gguf_fields *restrict fields, uint8_t *restrict bytes) {
    pack_six_bit_grids(fields, bytes);
    rq_pack_planes(bytes + 16, fields->codes, 256, 4, 32, 0);
}

const rq_codec rq_q4_k = {
    RQ_GGUF_TYPE("Q4_K", 256, 144, .id = 12, .file_type = 15, .unpack = unpack_q4_k,
                 .lattice = {32, 0, RQ_OFFSET}, .pack = pack_q4_k, .levels = 16,
                 .highest_multiple = 63),
    RQ_GGUF_WRITABLE(256),
};

/* the grids, 256 fifth bits, 256 nibbles */
static void unpack_q5_k(const uint8_t *restrict bytes, rq_gguf_block *restrict block) {
    unpack_six_bit_grids(bytes, block);
    rq_unpack_planes(block->codes, bytes + 48, 256, 4, 32, 0);
    add_high_bits(block->codes, bytes + 16, 1, 4);
}

static void pack_q5_k(const rq_gguf_fields *restrict fields, uint8_t *restrict bytes) {
    pack_six_bit_grids(fields, bytes);
    rq_pack_planes(bytes + 16, fields->codes, 256, 1, 32, 4);
    rq_pack_planes(bytes + 48, fields->codes, 256, 4, 32, 0);
}

const rq_codec rq_q5_k = {
    RQ_GGUF_TYPE("Q5_K", 256, 176, .id = 13, .file_type = 17, .unpack = unpack_q5_k,
                 .lattice = {32, 0, RQ_OFFSET}, .pack = pack_q5_k, .levels = 32,
                 .highest_multiple = 63),
    RQ_GGUF_WRITABLE(256),
};

/* 256 nibbles, 256 top bit pairs, 16 signed scales, d */
static void unpack_q6_k(const uint8_t *restrict bytes, rq_gguf_block *restrict block) {
    const float d = rq_f16_at(bytes + 208);
    for (size_t group = 0; group < 16; group++)
        block->scales[group] = d * (float)(int8_t)bytes[192 + group];
    rq_unpack_planes(block->codes, bytes, 256, 4, 64, -32);
    add_high_bits(block->codes, bytes + 128, 2, 4);
}

static void pack_q6_k(const rq_gguf_fields *restrict fields, uint8_t *restrict bytes) {
    rq_pack_planes(bytes, fields->codes, 256, 4, 64, 0);
    rq_pack_planes(bytes + 128, fields->codes, 256, 2, 32, 4);
    memcpy(bytes + 192, fields->multiples, 16);
    rq_put_f16(bytes + 208, fields->d);
}

const rq_codec rq_q6_k = {
    RQ_GGUF_TYPE("Q6_K", 256, 210, .id = 14, .file_type = 18, .unpack = unpack_q6_k,
                 .lattice = {16, 0, RQ_SIGNED}, .pack = pack_q6_k, .levels = 64,
                 .lowest_multiple = -128, .highest_multiple = 127, .d_at = 208),
    RQ_GGUF_WRITABLE(256),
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
