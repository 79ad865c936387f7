/* gguf:TYPE: GGUF's own blocks. Each type is a codec, and all share one decoder, for which a type
 * only unpacks its bits. */
#pragma once

#include "quant/codec.h"
#include "quant/gguf/rounder/rounder.h"

enum { RQ_GGUF_TYPE_COUNT = 43, RQ_GGUF_MAX_BLOCK = 256, RQ_GGUF_MIN_GROUP = 16 };

/* A block of any type, unpacked. A weight is its code's level · scale + offset in f32. */
typedef struct rq_gguf_block {
    int8_t codes[RQ_GGUF_MAX_BLOCK];
    float scales[RQ_GGUF_MAX_BLOCK / RQ_GGUF_MIN_GROUP];
    float offsets[RQ_GGUF_MAX_BLOCK / RQ_GGUF_MIN_GROUP]; /* only for a type with RQ_OFFSET */
} rq_gguf_block;

/* What a block is made from. A weight is (d · multiple) · level − dmin · min, with its group's
 * multiple and min and its code's level. */
typedef struct rq_gguf_fields {
    float d, dmin; /* which f16 holds */
    int8_t multiples[RQ_GGUF_MAX_BLOCK / RQ_GGUF_MIN_GROUP];
    int8_t mins[RQ_GGUF_MAX_BLOCK / RQ_GGUF_MIN_GROUP];
    const uint8_t *codes; /* from 0 */
} rq_gguf_fields;

typedef struct rq_gguf_type {
    const char *name;
    unsigned values, bytes; /* of a block */
    unsigned id;
    unsigned file_type; /* llama.cpp's label for a file that is mostly of this type */

    void (*unpack)(const uint8_t *restrict bytes, rq_gguf_block *restrict block);
    rq_lattice lattice;     /* no bits where the scales have more digits than f16 holds */
    const int8_t *codebook; /* the levels of 16 codes; NULL where each code is its own level */
    rq_dtype dtype;         /* of a plain type, which has no `unpack` */

    /* NULL, or makes a block of codes that are below `levels`. Without an offset or a codebook, the
     * middle one stands for zero. */
    void (*pack)(const rq_gguf_fields *restrict fields, uint8_t *restrict bytes);
    unsigned levels;
    /* The range of a group's multiple; a min runs from 0 to the same top. Both are 0 where a block
     * is one group, whose multiple and min are 1. */
    int lowest_multiple, highest_multiple;
    unsigned d_at; /* where a block has its d, which any dmin follows */
} rq_gguf_type;

static inline int rq_gguf_level(const rq_gguf_type *type, int code) {
    if (type->codebook)
        return type->codebook[code];
    return type->lattice.anchor == RQ_OFFSET ? code : code - (int)type->levels / 2;
}

/* For a type that has `pack`: unpacks a block as though its d and dmin were 1, so that its scales
 * are its multiples, and its offsets are minus its mins. */
static inline void rq_gguf_unpack_multiples(const rq_gguf_type *type, const uint8_t *bytes,
                                            rq_gguf_block *block) {
    static const uint16_t f16_ones[] = {0x3C00, 0x3C00};
    uint8_t copy[RQ_GGUF_MAX_BLOCK];
    memcpy(copy, bytes, type->bytes);
    memcpy(copy + type->d_at, f16_ones,
           (type->lattice.anchor == RQ_OFFSET ? 2 : 1) * sizeof *f16_ones);
    type->unpack(copy, block);
}

/* NULL for an id that is retired or unknown. */
const rq_gguf_type *rq_gguf_type_of(unsigned id);

/* For a known id. Floats and integers get their plain encoding. */
rq_encoding rq_gguf_encoding(unsigned id);

/* The reverse, for an encoding that has an id. */
unsigned rq_gguf_id_of(rq_encoding encoding);

/* The smallest type that packs one even grid of this many levels in blocks that divide `run`, or
 * NULL. */
const rq_gguf_type *rq_gguf_type_for_codes(unsigned levels, bool centred, size_t run);

static inline uint8_t *rq_gguf_block_at(const rq_band *band, size_t row, size_t col) {
    const rq_gguf_type *type = band->encoding.codec->gguf;
    return (uint8_t *)band->parts[0] + (row * band->cols + col) / type->values * type->bytes;
}

void rq_gguf_decode(const rq_band *band, rq_span span, float *values);

/* The first reference only decodes, which makes a type read-only. The second needs `pack`. */
extern const rq_kernels rq_gguf_reference, rq_gguf_encoder;
RQ_DECLARE_SIMD(extern const rq_kernels, rq_gguf);
#define RQ_GGUF_DECODERS RQ_VARIANTS(&rq_gguf_reference, &rq_gguf)

/* The traits that the writable types share. */
#define RQ_GGUF_WRITABLE(block_values) \
    .kernels = RQ_VARIANTS(&rq_gguf_encoder, &rq_gguf), .rounder = &rq_gguf_rounder_##block_values

rq_lattice rq_gguf_lattice(rq_encoding encoding);
rq_grid rq_gguf_grid(const rq_band *band, size_t row, size_t col);
/* For a type whose block is one evenly spaced grid. */
void rq_gguf_set_grid(const rq_band *band, size_t row, size_t col, rq_grid grid);

/* The traits that follow from a type's name, the values and bytes of its block, and the other
 * members of its rq_gguf_type. */
#define RQ_GGUF_TYPE(type_name, block_values, block_bytes, ...)                          \
    .name = "gguf:" type_name, .parts = {{".blocks", RQ_U8, RQ_PER_BLOCK, block_bytes}}, \
    .block = (block_values),                                                             \
    .gguf = &(const rq_gguf_type){type_name, block_values, block_bytes, __VA_ARGS__},    \
    .lattice = rq_gguf_lattice, .grid = rq_gguf_grid
