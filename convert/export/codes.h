/* Whole-number codes on their way to another format's bits. */
#pragma once

#include "base/half.h"
#include "formats/tensor.h"
#include "quant/carry.h"

/* How a tensor's codes travel. */
typedef struct rq_carrier {
    rq_encoding encoding;  /* int3 to int8: the source's own, if it is one of those that fit */
    unsigned group;        /* the largest that divides both the source's group and its rows */
    unsigned bits, levels; /* that the codes need */
    bool centred;          /* on zero, and so in int8; else each group has an offset */
} rq_carrier;

/* Whether a quantized matrix fits groups of 32 codes of up to 8 bits. */
bool rq_takes_codes(rq_encoding encoding, size_t cols);

/* For such a matrix. `largest_group` is the target's. An encoding whose grid does not carry,
 * or needs an offset and more than `offset_bits`, is rounded again to int8:g32. */
rq_carrier rq_carrier_for(rq_encoding source, size_t cols, unsigned largest_group,
                          unsigned offset_bits);

/* A row of a carrier's band, as a byte for each code, with int8's centred among the `levels`.
 * False if one lies outside them. */
bool rq_unpack_row(const rq_band *band, size_t row, unsigned levels, uint8_t *codes);

/* Whether a band's first part is the very stream that rq_pack_row would give. */
bool rq_codes_are_stream(rq_encoding encoding, unsigned levels);

/* The scale of a column's group, and the value of the code 0 that rq_unpack_row gives. */
rq_grid rq_grid_at(const rq_band *band, size_t row, size_t col, unsigned levels);

/* Codes, in a multiple of 8, as a little-endian stream of bits. `levels` is a power of two. */
void rq_pack_row(const uint8_t *codes, size_t count, unsigned levels, uint8_t *stream);

/* Rounds the scales in a row of centred codes to those that bf16 holds, and keeps the codes. */
void rq_round_scales(const rq_band *band, size_t row);

float rq_get_scale(const void *scales, rq_dtype dtype, size_t index);
/* False where the type does not reach that far. */
static inline bool rq_put_scale(void *scales, rq_dtype dtype, size_t index, float value) {
    if (dtype == RQ_F32)
        ((float *)scales)[index] = value;
    else
        ((uint16_t *)scales)[index] =
            dtype == RQ_F16 ? rq_float_to_f16(value) : rq_float_to_bf16(value);
    return dtype != RQ_F16 || fabsf(value) <= RQ_F16_MAX;
}
