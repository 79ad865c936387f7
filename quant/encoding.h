/* An encoding's name, and the parts in which it stores a tensor. */
#pragma once

#include "base/error.h"
#include "quant/dtype.h"

enum { RQ_MAX_PARTS = 4 };

/* These are the rows that code outside their files names. traits.h has all of them. */
typedef struct rq_codec rq_codec;
extern const rq_codec rq_plain, rq_int3, rq_int4, rq_int5, rq_int6, rq_int8, rq_int8_offset,
    rq_int4_symmetric, rq_int4_asymmetric, rq_fp8, rq_fp8_channel, rq_nvfp4, rq_mxfp4, rq_unary,
    rq_affine;

typedef struct rq_encoding {
    const rq_codec *codec;
    /* int2 to int8: the group. unary: the largest magnitude. plain: the dtype. */
    unsigned option;
} rq_encoding;

static inline rq_encoding rq_plain_encoding(rq_dtype dtype) {
    return (rq_encoding){&rq_plain, dtype};
}

static inline bool rq_encoding_equal(rq_encoding a, rq_encoding b) {
    return a.codec == b.codec && a.option == b.option;
}

/* "int4", "int4:g32", "bf16" and so on. The error lists the choices. */
bool rq_encoding_parse(const char *name, rq_encoding *encoding, rq_error *error);
/* The full name: "int4:g64". */
rq_label rq_encoding_label(rq_encoding encoding);
/* The same without an option that is the default: "int4". */
rq_label rq_encoding_short_label(rq_encoding encoding);

/* False for integers and other plain types that are carried along, never converted. */
bool rq_encoding_is_real(rq_encoding encoding);
/* Whether floats can be turned into it. Whether it runs packed is for each back end to say. */
bool rq_encoding_is_writable(rq_encoding encoding);
/* Whether rows of so many values are whole blocks, or need not be. */
bool rq_encoding_takes_width(rq_encoding encoding, size_t cols);

/* Whether a weight depends on all of its row, so that only whole rows can be decoded. */
bool rq_encoding_is_rotated(rq_encoding encoding);

/* One part of a tensor, or of a matrix with `cols` columns. */
typedef struct rq_part {
    const char *suffix; /* follows the tensor's name: ".q8", or "" for a plain tensor */
    rq_dtype dtype;
    size_t row_bytes;
    size_t rows_shared; /* how many rows of weights share one stored row */
} rq_part;

#define RQ_ALL_ROWS ((size_t)1 << 62) /* every band of a matrix then holds that one row */

int rq_part_count(rq_encoding encoding);
rq_part rq_part_of(rq_encoding encoding, int part, size_t cols);

/* A tensor that is not plain has rank 2, or rank 3 if it is a stack of matrices. */
rq_shape rq_part_shape(rq_encoding encoding, int part, const rq_shape *tensor);
uint64_t rq_part_bytes(rq_encoding encoding, int part, const rq_shape *tensor);
uint64_t rq_encoded_bytes(rq_encoding encoding, const rq_shape *tensor);
