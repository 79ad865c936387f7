/* The types whose nibbles choose among 16 unevenly spaced levels. */
#include "quant/float/fp8.h"
#include "quant/gguf/bits.h"

const int8_t rq_iq4_levels[16] = {-127, -104, -83, -65, -49, -35, -22, -10,
                                  1,    13,   25,  38,  53,  69,  89,  113};

/* Doubled to make them whole, so the FP4 types halve their scales. */
const int8_t rq_doubled_e2m1[16] = {0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12};

/* d, 32 nibbles */
static void unpack_iq4_nl(const uint8_t *restrict bytes, rq_gguf_block *restrict block) {
    block->scales[0] = rq_f16_at(bytes);
    rq_unpack_planes(block->codes, bytes + 2, 32, 4, 16, 0);
}

static void pack_iq4_nl(const rq_gguf_fields *restrict fields, uint8_t *restrict bytes) {
    rq_put_nibbles(rq_put_f16(bytes, fields->d), fields->codes);
}

const rq_codec rq_iq4_nl = {
    RQ_GGUF_TYPE("IQ4_NL", 32, 18, .id = 20, .file_type = 25, .unpack = unpack_iq4_nl,
                 .lattice = {32, 8, RQ_SIGNED}, .codebook = rq_iq4_levels, .pack = pack_iq4_nl,
                 .levels = 16),
    RQ_GGUF_WRITABLE(32),
};

/* d, the top bits and then the nibbles of 8 scales, 256 nibbles */
static void unpack_iq4_xs(const uint8_t *restrict bytes, rq_gguf_block *restrict block) {
    const float d = rq_f16_at(bytes);
    for (size_t group = 0; group < 8; group++)
        block->scales[group] =
            d * (float)(16 * rq_field(bytes + 2, 2, group) + rq_field(bytes + 4, 4, group) - 32);
    rq_unpack_planes(block->codes, bytes + 8, 256, 4, 16, 0);
}

static void pack_iq4_xs(const rq_gguf_fields *restrict fields, uint8_t *restrict bytes) {
    uint8_t raised[8];
    for (size_t group = 0; group < 8; group++)
        raised[group] = (uint8_t)(fields->multiples[group] + 32);
    rq_put_f16(bytes, fields->d);
    rq_pack_planes(bytes + 2, raised, 8, 2, 1, 4);
    rq_pack_planes(bytes + 4, raised, 8, 4, 1, 0);
    rq_pack_planes(bytes + 8, fields->codes, 256, 4, 16, 0);
}

const rq_codec rq_iq4_xs = {
    RQ_GGUF_TYPE("IQ4_XS", 256, 136, .id = 23, .file_type = 30, .unpack = unpack_iq4_xs,
                 .lattice = {32, 0, RQ_SIGNED}, .codebook = rq_iq4_levels, .pack = pack_iq4_xs,
                 .levels = 16, .lowest_multiple = -32, .highest_multiple = 31),
    RQ_GGUF_WRITABLE(256),
};

/* an exponent, 32 nibbles */
static void unpack_mxfp4(const uint8_t *restrict bytes, rq_gguf_block *restrict block) {
    const uint32_t exponent = bytes[0];
    block->scales[0] = rq_bits_float(exponent < 2 ? 0x200000U << exponent : (exponent - 1) << 23);
    rq_unpack_planes(block->codes, bytes + 1, 32, 4, 16, 0);
}

const rq_codec rq_gguf_mxfp4 = {
    RQ_GGUF_TYPE("MXFP4", 32, 17, .id = 39, .file_type = 38, .unpack = unpack_mxfp4,
                 .lattice = {32, 5, RQ_SIGNED}, .codebook = rq_doubled_e2m1),
    .kernels = RQ_GGUF_DECODERS,
};

/* 4 E4M3 scales, 64 nibbles. As in ggml, the sign is ignored and 0x7F is zero. */
static void unpack_nvfp4(const uint8_t *restrict bytes, rq_gguf_block *restrict block) {
    for (size_t group = 0; group < 4; group++) {
        const uint8_t code = bytes[group];
        const float scale = code == 0xFF ? 480 : rq_fp8_to_float(code & 0x7F);
        block->scales[group] = code == 0x7F ? 0 : scale / 2;
    }
    rq_unpack_planes(block->codes, bytes + 4, 64, 4, 8, 0);
}

const rq_codec rq_gguf_nvfp4 = {
    RQ_GGUF_TYPE("NVFP4", 64, 36, .id = 40, .file_type = 39, .unpack = unpack_nvfp4,
                 .lattice = {16, 5, RQ_SIGNED}, .codebook = rq_doubled_e2m1),
    .kernels = RQ_GGUF_DECODERS,
};
