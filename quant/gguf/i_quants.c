/* I-quants: 256 values, where each run of 8 comes from a codebook, and a group's scale is an odd
 * multiple of a fraction of the f16 d. */
#include "quant/gguf/bits.h"

static float odd_multiple(float unit, unsigned step) {
    return unit * (float)(2 * step + 1);
}

static int8_t with_sign(int magnitude, unsigned negative) {
    return (int8_t)(negative & 1 ? -magnitude : magnitude);
}

/* Where only seven signs are stored, the eighth makes the negative ones even in number. */
static unsigned complete_signs(unsigned bits) {
    return (bits & 127) | (unsigned)__builtin_parity(bits & 127) << 7;
}

/* −1, 0 or 1, all shifted up or down by an eighth; in eighths. */
static void iq1_run(int8_t *codes, unsigned index, bool down) {
    for (size_t i = 0; i < 8; i++)
        codes[i] = (int8_t)(8 * (rq_iq1_codebook[index] >> 2 * i & 3) - (down ? 9 : 7));
}

/* d, 32 indices, a word for each group: 4 × 3 more index bits, the scale and the shift */
static void unpack_iq1_s(const uint8_t *restrict bytes, rq_gguf_block *restrict block) {
    const float unit = rq_f16_at(bytes) / 8;
    for (size_t run = 0; run < 32; run++) {
        const unsigned word = rq_u16_at(bytes + 34 + run / 4 * 2);
        block->scales[run / 4] = odd_multiple(unit, word >> 12 & 7);
        iq1_run(block->codes + 8 * run, bytes[2 + run] | (word >> run % 4 * 3 & 7) << 8,
                word >> 15);
    }
}

const rq_codec rq_iq1_s = {
    RQ_GGUF_TYPE("IQ1_S", 256, 50, .id = 19, .file_type = 24, .unpack = unpack_iq1_s,
                 .lattice = {32, 0, RQ_SIGNED}),
    .kernels = RQ_GGUF_DECODERS,
};

/* 32 indices, 32 nibbles of 3 more bits and the shift, 4 words of 4 scales and a nibble of d */
static void unpack_iq1_m(const uint8_t *restrict bytes, rq_gguf_block *restrict block) {
    unsigned d = 0;
    for (size_t i = 0; i < 4; i++)
        d |= rq_u16_at(bytes + 48 + 2 * i) >> 12 << 4 * i;
    const float unit = rq_f16_to_float((uint16_t)d) / 8;
    for (size_t group = 0; group < 16; group++)
        block->scales[group] =
            odd_multiple(unit, rq_u16_at(bytes + 48 + group / 4 * 2) >> group % 4 * 3 & 7);
    for (size_t run = 0; run < 32; run++) {
        const unsigned nibble = rq_field(bytes + 32, 4, run);
        iq1_run(block->codes + 8 * run, bytes[run] | (nibble & 7) << 8, nibble >> 3);
    }
}

const rq_codec rq_iq1_m = {
    RQ_GGUF_TYPE("IQ1_M", 256, 56, .id = 29, .file_type = 31, .unpack = unpack_iq1_m,
                 .lattice = {16, 0, RQ_SIGNED}),
    .kernels = RQ_GGUF_DECODERS,
};

static void iq2_run(int8_t *codes, unsigned entry, unsigned signs) {
    static const int8_t magnitudes[4] = {8, 25, 43};
    for (size_t i = 0; i < 8; i++)
        codes[i] = with_sign(magnitudes[entry >> 2 * i & 3], signs >> i);
}

/* d, and for each group 4 indices and a word: 4 × 7 signs and the scale */
static void unpack_iq2_xxs(const uint8_t *restrict bytes, rq_gguf_block *restrict block) {
    const float unit = rq_f16_at(bytes) / 8;
    for (size_t run = 0; run < 32; run++) {
        const uint8_t *group = bytes + 2 + run / 4 * 8;
        const uint32_t word = rq_u32_at(group + 4);
        block->scales[run / 4] = odd_multiple(unit, word >> 28);
        iq2_run(block->codes + 8 * run, rq_iq2_xxs_codebook[group[run % 4]],
                complete_signs(word >> run % 4 * 7));
    }
}

const rq_codec rq_iq2_xxs = {
    RQ_GGUF_TYPE("IQ2_XXS", 256, 66, .id = 16, .file_type = 19, .unpack = unpack_iq2_xxs,
                 .lattice = {32, 0, RQ_SIGNED}),
    .kernels = RQ_GGUF_DECODERS,
};

static void nibble_scales(rq_gguf_block *block, float unit, const uint8_t *bytes, size_t count) {
    for (size_t group = 0; group < count; group++)
        block->scales[group] = odd_multiple(unit, rq_field(bytes, 4, group));
}

/* d, 32 words of an index and 7 signs, 16 scales */
static void unpack_iq2_xs(const uint8_t *restrict bytes, rq_gguf_block *restrict block) {
    nibble_scales(block, rq_f16_at(bytes) / 8, bytes + 66, 16);
    for (size_t run = 0; run < 32; run++) {
        const unsigned word = rq_u16_at(bytes + 2 + 2 * run);
        iq2_run(block->codes + 8 * run, rq_iq2_xs_codebook[word & 511], complete_signs(word >> 9));
    }
}

const rq_codec rq_iq2_xs = {
    RQ_GGUF_TYPE("IQ2_XS", 256, 74, .id = 17, .file_type = 20, .unpack = unpack_iq2_xs,
                 .lattice = {16, 0, RQ_SIGNED}),
    .kernels = RQ_GGUF_DECODERS,
};

/* d, 32 indices, 256 signs, 32 × 2 more index bits, 16 scales */
static void unpack_iq2_s(const uint8_t *restrict bytes, rq_gguf_block *restrict block) {
    nibble_scales(block, rq_f16_at(bytes) / 8, bytes + 74, 16);
    for (size_t run = 0; run < 32; run++)
        iq2_run(block->codes + 8 * run,
                rq_iq2_s_codebook[bytes[2 + run] | rq_field(bytes + 66, 2, run) << 8],
                bytes[34 + run]);
}

const rq_codec rq_iq2_s = {
    RQ_GGUF_TYPE("IQ2_S", 256, 82, .id = 22, .file_type = 29, .unpack = unpack_iq2_s,
                 .lattice = {16, 0, RQ_SIGNED}),
    .kernels = RQ_GGUF_DECODERS,
};

/* IQ3's entries are half a run each. */
static void iq3_half_run(int8_t *codes, const int8_t magnitudes[8], unsigned entry,
                         unsigned signs) {
    for (size_t i = 0; i < 4; i++)
        codes[i] = with_sign(magnitudes[entry >> 3 * i & 7], signs >> i);
}

/* d, 64 indices, a word for each group: 4 × 7 signs and the scale */
static void unpack_iq3_xxs(const uint8_t *restrict bytes, rq_gguf_block *restrict block) {
    static const int8_t magnitudes[8] = {4, 12, 20, 28, 36, 44, 52, 62};
    const float unit = rq_f16_at(bytes) / 4;
    for (size_t half = 0; half < 64; half++) {
        const uint32_t word = rq_u32_at(bytes + 66 + half / 8 * 4);
        block->scales[half / 8] = odd_multiple(unit, word >> 28);
        iq3_half_run(block->codes + 4 * half, magnitudes, rq_iq3_xxs_codebook[bytes[2 + half]],
                     complete_signs(word >> half / 2 % 4 * 7) >> half % 2 * 4);
    }
}

const rq_codec rq_iq3_xxs = {
    RQ_GGUF_TYPE("IQ3_XXS", 256, 98, .id = 18, .file_type = 23, .unpack = unpack_iq3_xxs,
                 .lattice = {32, 0, RQ_SIGNED}),
    .kernels = RQ_GGUF_DECODERS,
};

/* d, 64 indices, their 64 ninth bits, 256 signs, 8 scales */
static void unpack_iq3_s(const uint8_t *restrict bytes, rq_gguf_block *restrict block) {
    static const int8_t magnitudes[8] = {1, 3, 5, 7, 9, 11, 13, 15};
    nibble_scales(block, rq_f16_at(bytes), bytes + 106, 8);
    for (size_t half = 0; half < 64; half++)
        iq3_half_run(block->codes + 4 * half, magnitudes,
                     rq_iq3_s_codebook[bytes[2 + half] | rq_field(bytes + 66, 1, half) << 8],
                     rq_field(bytes + 74, 4, half));
}

const rq_codec rq_iq3_s = {
    RQ_GGUF_TYPE("IQ3_S", 256, 110, .id = 21, .file_type = 26, .unpack = unpack_iq3_s,
                 .lattice = {32, 0, RQ_SIGNED}),
    .kernels = RQ_GGUF_DECODERS,
};
