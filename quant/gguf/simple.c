/* The types with one f16 scale d for the whole block, and perhaps an f16 offset m. */
#include "quant/gguf/bits.h"

/* d, 128 signs */
static void unpack_q1_0(const uint8_t *restrict bytes, rq_gguf_block *restrict block) {
    block->scales[0] = rq_f16_at(bytes);
    for (size_t i = 0; i < 128; i++)
        block->codes[i] = (int8_t)(2 * rq_field(bytes + 2, 1, i) - 1);
}

const rq_codec rq_q1_0 = {
    RQ_GGUF_TYPE("Q1_0", 128, 18, .id = 41, .file_type = 40, .unpack = unpack_q1_0,
                 .lattice = {128, 2, RQ_SIGNED}),
    .kernels = RQ_GGUF_DECODERS,
};

/* d, 64 codes */
static void unpack_q2_0(const uint8_t *restrict bytes, rq_gguf_block *restrict block) {
    block->scales[0] = rq_f16_at(bytes);
    for (size_t i = 0; i < 64; i++)
        block->codes[i] = (int8_t)(rq_field(bytes + 2, 2, i) - 1);
}

static void pack_q2_0(const rq_gguf_fields *restrict fields, uint8_t *restrict bytes) {
    const uint8_t *codes = fields->codes;
    bytes = rq_put_f16(bytes, fields->d);
    for (size_t i = 0; i < 16; i++, codes += 4)
        bytes[i] = (uint8_t)(codes[0] | codes[1] << 2 | codes[2] << 4 | codes[3] << 6);
}

const rq_codec rq_q2_0 = {
    RQ_GGUF_TYPE("Q2_0", 64, 18, .id = 42, .file_type = 41, .unpack = unpack_q2_0,
                 .lattice = {64, 3, RQ_SIGNED}, .pack = pack_q2_0, .levels = 3),
    .kernels = RQ_GGUF_DECODERS,
};

/* d, 32 nibbles */
static void unpack_q4_0(const uint8_t *restrict bytes, rq_gguf_block *restrict block) {
    block->scales[0] = rq_f16_at(bytes);
    rq_unpack_planes(block->codes, bytes + 2, 32, 4, 16, -8);
}

static void pack_q4_0(const rq_gguf_fields *restrict fields, uint8_t *restrict bytes) {
    rq_put_nibbles(rq_put_f16(bytes, fields->d), fields->codes);
}

const rq_codec rq_q4_0 = {
    RQ_GGUF_TYPE("Q4_0", 32, 18, .id = 2, .file_type = 2, .unpack = unpack_q4_0,
                 .lattice = {32, 4, RQ_SIGNED}, .pack = pack_q4_0, .levels = 16),
    RQ_GGUF_WRITABLE(32),
    .set_grid = rq_gguf_set_grid,
};

/* d, m, 32 nibbles */
static void unpack_q4_1(const uint8_t *restrict bytes, rq_gguf_block *restrict block) {
    block->scales[0] = rq_f16_at(bytes);
    block->offsets[0] = rq_f16_at(bytes + 2);
    rq_unpack_planes(block->codes, bytes + 4, 32, 4, 16, 0);
}

static void pack_q4_1(const rq_gguf_fields *restrict fields, uint8_t *restrict bytes) {
    rq_put_nibbles(rq_put_f16(rq_put_f16(bytes, fields->d), -fields->dmin), fields->codes);
}

const rq_codec rq_q4_1 = {
    RQ_GGUF_TYPE("Q4_1", 32, 20, .id = 3, .file_type = 3, .unpack = unpack_q4_1,
                 .lattice = {32, 4, RQ_OFFSET}, .pack = pack_q4_1, .levels = 16),
    RQ_GGUF_WRITABLE(32),
    .set_grid = rq_gguf_set_grid,
};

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

static void unpack_q5_0(const uint8_t *restrict bytes, rq_gguf_block *restrict block) {
    block->scales[0] = rq_f16_at(bytes);
    unpack_five_bits(block->codes, bytes + 2, -16);
}

static void put_five_bits(uint8_t *restrict bytes, const uint8_t *restrict codes) {
    for (size_t i = 0; i < 4; i++) {
        uint64_t word;
        memcpy(&word, codes + 8 * i, sizeof word);
        /* The product gathers the lowest bit of each byte in its top byte. */
        bytes[i] = (uint8_t)((word >> 4 & 0x0101010101010101) * 0x0102040810204080 >> 56);
    }
    rq_put_nibbles(bytes + 4, codes);
}

static void pack_q5_0(const rq_gguf_fields *restrict fields, uint8_t *restrict bytes) {
    put_five_bits(rq_put_f16(bytes, fields->d), fields->codes);
}

const rq_codec rq_q5_0 = {
    RQ_GGUF_TYPE("Q5_0", 32, 22, .id = 6, .file_type = 8, .unpack = unpack_q5_0,
                 .lattice = {32, 5, RQ_SIGNED}, .pack = pack_q5_0, .levels = 32),
    RQ_GGUF_WRITABLE(32),
    .set_grid = rq_gguf_set_grid,
};

static void unpack_q5_1(const uint8_t *restrict bytes, rq_gguf_block *restrict block) {
    block->scales[0] = rq_f16_at(bytes);
    block->offsets[0] = rq_f16_at(bytes + 2);
    unpack_five_bits(block->codes, bytes + 4, 0);
}

static void pack_q5_1(const rq_gguf_fields *restrict fields, uint8_t *restrict bytes) {
    put_five_bits(rq_put_f16(rq_put_f16(bytes, fields->d), -fields->dmin), fields->codes);
}

const rq_codec rq_q5_1 = {
    RQ_GGUF_TYPE("Q5_1", 32, 24, .id = 7, .file_type = 9, .unpack = unpack_q5_1,
                 .lattice = {32, 5, RQ_OFFSET}, .pack = pack_q5_1, .levels = 32),
    RQ_GGUF_WRITABLE(32),
    .set_grid = rq_gguf_set_grid,
};

/* d, 32 codes */
static void unpack_q8_0(const uint8_t *restrict bytes, rq_gguf_block *restrict block) {
    block->scales[0] = rq_f16_at(bytes);
    memcpy(block->codes, bytes + 2, 32);
}

static void pack_q8_0(const rq_gguf_fields *restrict fields, uint8_t *restrict bytes) {
    bytes = rq_put_f16(bytes, fields->d);
    for (size_t i = 0; i < 32; i++)
        bytes[i] = fields->codes[i] ^ 0x80;
}

const rq_codec rq_q8_0 = {
    RQ_GGUF_TYPE("Q8_0", 32, 34, .id = 8, .file_type = 7, .unpack = unpack_q8_0,
                 .lattice = {32, 8, RQ_SIGNED}, .pack = pack_q8_0, .levels = 256),
    RQ_GGUF_WRITABLE(32),
    .set_grid = rq_gguf_set_grid,
};

/* d, a sum that only products use, 32 codes */
static void unpack_q8_1(const uint8_t *restrict bytes, rq_gguf_block *restrict block) {
    block->scales[0] = rq_f16_at(bytes);
    memcpy(block->codes, bytes + 4, 32);
}

const rq_codec rq_q8_1 = {
    RQ_GGUF_TYPE("Q8_1", 32, 36, .id = 9, .unpack = unpack_q8_1, .lattice = {32, 8, RQ_SIGNED}),
    .kernels = RQ_GGUF_DECODERS,
};

/* A byte is a fraction of 256, whose digits in base 3 are codes `run` apart. */
static inline void unpack_trits(int8_t *restrict codes, const uint8_t *bytes, size_t run,
                                size_t digits) {
    for (size_t digit = 0, power = 1; digit < digits; digit++, power *= 3)
        for (size_t i = 0; i < run; i++)
            codes[digit * run + i] = (int8_t)(((uint8_t)(bytes[i] * power) * 3 >> 8) - 1);
}

/* runs of 32, 16 and 4 bytes, d */
static void unpack_tq1_0(const uint8_t *restrict bytes, rq_gguf_block *restrict block) {
    unpack_trits(block->codes, bytes, 32, 5);
    unpack_trits(block->codes + 160, bytes + 32, 16, 5);
    unpack_trits(block->codes + 240, bytes + 48, 4, 4);
    block->scales[0] = rq_f16_at(bytes + 52);
}

static void put_trits(uint8_t *restrict bytes, const uint8_t *restrict codes, size_t run,
                      size_t digits) {
    for (size_t i = 0; i < run; i++) {
        unsigned number = 0;
        for (size_t digit = 0; digit < 5; digit++)
            number = 3 * number + (digit < digits ? codes[digit * run + i] : 0);
        bytes[i] = (uint8_t)((number * 256 + 242) / 243);
    }
}

static void pack_tq1_0(const rq_gguf_fields *restrict fields, uint8_t *restrict bytes) {
    const uint8_t *codes = fields->codes;
    put_trits(bytes, codes, 32, 5);
    put_trits(bytes + 32, codes + 160, 16, 5);
    put_trits(bytes + 48, codes + 240, 4, 4);
    rq_put_f16(bytes + 52, fields->d);
}

const rq_codec rq_tq1_0 = {
    RQ_GGUF_TYPE("TQ1_0", 256, 54, .id = 34, .file_type = 36, .unpack = unpack_tq1_0,
                 .lattice = {256, 2, RQ_SIGNED}, .pack = pack_tq1_0, .levels = 3),
    .kernels = RQ_GGUF_DECODERS,
};

/* 256 codes, d */
static void unpack_tq2_0(const uint8_t *restrict bytes, rq_gguf_block *restrict block) {
    rq_unpack_planes(block->codes, bytes, 256, 2, 32, -1);
    block->scales[0] = rq_f16_at(bytes + 64);
}

const rq_codec rq_tq2_0 = {
    RQ_GGUF_TYPE("TQ2_0", 256, 66, .id = 35, .file_type = 37, .unpack = unpack_tq2_0,
                 .lattice = {256, 3, RQ_SIGNED}),
    .kernels = RQ_GGUF_DECODERS,
};
