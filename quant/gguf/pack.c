/* Each is the reverse of its unpacker in simple.c. */
#include "quant/gguf/pack.h"

static uint8_t *put_f16(uint8_t *bytes, float value) {
    const uint16_t half = rq_float_to_f16(value);
    memcpy(bytes, &half, sizeof half);
    return bytes + sizeof half;
}

static void put_nibbles(uint8_t *restrict bytes, const uint8_t *restrict codes) {
    for (size_t i = 0; i < 16; i++)
        bytes[i] = (uint8_t)((codes[i] & 15) | codes[16 + i] << 4);
}

static void put_five_bits(uint8_t *restrict bytes, const uint8_t *restrict codes) {
    for (size_t i = 0; i < 4; i++) {
        uint64_t word;
        memcpy(&word, codes + 8 * i, sizeof word);
        /* The product gathers the lowest bit of each byte in its top byte. */
        bytes[i] = (uint8_t)((word >> 4 & 0x0101010101010101) * 0x0102040810204080 >> 56);
    }
    put_nibbles(bytes + 4, codes);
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

static void pack_tq1_0(const uint8_t *restrict codes, rq_grid grid, uint8_t *restrict bytes) {
    put_trits(bytes, codes, 32, 5);
    put_trits(bytes + 32, codes + 160, 16, 5);
    put_trits(bytes + 48, codes + 240, 4, 4);
    put_f16(bytes + 52, grid.scale);
}

static void pack_q2_0(const uint8_t *restrict codes, rq_grid grid, uint8_t *restrict bytes) {
    bytes = put_f16(bytes, grid.scale);
    for (size_t i = 0; i < 16; i++, codes += 4)
        bytes[i] = (uint8_t)(codes[0] | codes[1] << 2 | codes[2] << 4 | codes[3] << 6);
}

static void pack_q4_0(const uint8_t *restrict codes, rq_grid grid, uint8_t *restrict bytes) {
    put_nibbles(put_f16(bytes, grid.scale), codes);
}

static void pack_q4_1(const uint8_t *restrict codes, rq_grid grid, uint8_t *restrict bytes) {
    put_nibbles(put_f16(put_f16(bytes, grid.scale), grid.lowest), codes);
}

static void pack_q5_0(const uint8_t *restrict codes, rq_grid grid, uint8_t *restrict bytes) {
    put_five_bits(put_f16(bytes, grid.scale), codes);
}

static void pack_q5_1(const uint8_t *restrict codes, rq_grid grid, uint8_t *restrict bytes) {
    put_five_bits(put_f16(put_f16(bytes, grid.scale), grid.lowest), codes);
}

static void pack_q8_0(const uint8_t *restrict codes, rq_grid grid, uint8_t *restrict bytes) {
    bytes = put_f16(bytes, grid.scale);
    for (size_t i = 0; i < 32; i++)
        bytes[i] = codes[i] ^ 0x80;
}

/* Smallest first. */
static const rq_gguf_packing packings[] = {
    {34, 3, pack_tq1_0}, {42, 3, pack_q2_0}, {2, 16, pack_q4_0},  {3, 16, pack_q4_1},
    {6, 32, pack_q5_0},  {7, 32, pack_q5_1}, {8, 256, pack_q8_0},
};

const rq_gguf_packing *rq_gguf_packing_for(unsigned levels, bool centred, size_t run) {
    for (size_t i = 0; i < RQ_COUNT(packings); i++) {
        const rq_gguf_type *type = rq_gguf_type_of(packings[i].id);
        if (levels <= packings[i].levels && centred == (type->lattice.anchor == RQ_SIGNED) &&
            run % type->values == 0)
            return &packings[i];
    }
    return NULL;
}

const rq_gguf_packing *rq_gguf_packing_of(unsigned id) {
    for (size_t i = 0; i < RQ_COUNT(packings); i++)
        if (packings[i].id == id)
            return &packings[i];
    return NULL;
}
