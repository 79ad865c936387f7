/* gguf:TYPE: GGUF's own blocks, kept as they are. The encoding's option is the type's id. */
#pragma once

#include "quant/codec.h"

enum { RQ_GGUF_TYPE_COUNT = 43, RQ_GGUF_MAX_BLOCK = 256, RQ_GGUF_MIN_GROUP = 16 };

/* A block of any type, unpacked. A weight is its code's level · scale + offset in f32. */
typedef struct rq_gguf_block {
    int8_t codes[RQ_GGUF_MAX_BLOCK];
    float scales[RQ_GGUF_MAX_BLOCK / RQ_GGUF_MIN_GROUP];
    float offsets[RQ_GGUF_MAX_BLOCK / RQ_GGUF_MIN_GROUP]; /* only for a type with RQ_OFFSET */
} rq_gguf_block;

typedef void rq_gguf_unpacker(const uint8_t *restrict bytes, rq_gguf_block *restrict block);

typedef struct rq_gguf_type {
    const char *name;
    unsigned values, bytes; /* of a block */
    rq_gguf_unpacker *unpack;
    rq_lattice lattice;   /* no bits where the scales have more digits than f16 holds */
    const int8_t *levels; /* of 16 codes; NULL where each code is its own level */
    rq_dtype dtype;       /* of a plain type, which has no unpacker */
} rq_gguf_type;

/* NULL for an id that is retired or unknown. */
const rq_gguf_type *rq_gguf_type_of(unsigned id);

/* For a known id. Floats and integers get their plain encoding. */
rq_encoding rq_gguf_encoding(unsigned id);

/* The reverse, for an encoding that has an id. */
unsigned rq_gguf_id_of(rq_encoding encoding);

/* How many values a row's width must be a multiple of: 1 for any other encoding. */
size_t rq_gguf_block_values(rq_encoding encoding);

static inline const uint8_t *rq_gguf_block_at(const rq_band *band, const rq_gguf_type *type,
                                              size_t row, size_t col) {
    return (uint8_t *)band->parts[0] + (row * band->cols + col) / type->values * type->bytes;
}

RQ_DECLARE_SIMD(extern const rq_kernels, rq_gguf);
