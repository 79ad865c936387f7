/* trellis2 to trellis6. A row is divided by its matrix's column scales, rotated so that it looks
 * Gaussian, and cut into streams of 128 values. A stream is a ring of bits, and each value's level
 * follows from a window that moves `bits` along it. docs/format.md has the layout.
 *
 * A stream lies in words whose eight nibbles are eight stretches of the ring. So one operation on
 * whole words, or on vectors of them, works on eight values or more. */
#pragma once

#include "base/scratch.h"
#include "quant/codec.h"
#include "quant/rounder.h"

enum {
    RQ_STREAM = 128,
    RQ_STRETCHES = 8,
    RQ_STREAM_STEPS = RQ_STREAM / RQ_STRETCHES, /* the values of a stretch */
    RQ_WINDOW_BITS = 14,
    RQ_MAX_TRELLIS_BITS = 6,
    RQ_MAX_STREAM_WORDS = RQ_STREAM * RQ_MAX_TRELLIS_BITS / 32,
};

/* Each of a window's two indices is the exclusive or of its first nibble, its last, and the one
 * that starts at a tap. */
enum { RQ_FIRST_TAP = 4, RQ_SECOND_TAP = 6, RQ_LAST_NIBBLE = RQ_WINDOW_BITS - 4 };

/* For each number of bits. A level is the sum of an entry of each table: from −64 to 63 up to five
 * bits, and a signed byte at six. Each table spans less than 128. They were trained on a Gaussian,
 * each entry moving to the mean of what it stood for. */
/* clang-format off */
#define RQ_TRELLIS_TABLES {                                                         \
    {{-9, -22, -31, 6, -16, -5, -7, 5, -2, 12, 17, -1, 28, -1, -7, 16},             \
     {20, -16, 10, -2, 11, 5, -32, -9, 2, 4, 35, -21, -10, 24, -7, 10}},            \
    {{10, -9, -31, -6, -2, 16, 2, -18, -11, 7, 32, 6, 1, -16, -1, 19},              \
     {14, 6, -2, -11, -21, -15, 8, 11, 3, -2, -7, 31, 20, -32, 1, -7}},             \
    {{-15, 0, 5, 4, 14, -4, 18, 1, -10, -11, 7, 10, -6, 27, -2, -37},               \
     {12, 3, 0, -10, 36, -6, 7, -18, -3, -13, 10, -1, 4, -27, 17, -8}},             \
    {{8, 13, -31, 2, 5, 31, -22, -5, -7, -9, 22, -4, 1, -15, 11, -1},               \
     {6, 32, 8, 6, -33, -8, -6, -12, 18, 13, -1, 4, -14, -19, 2, 0}},               \
    {{-24, 45, 19, -20, -4, 22, -9, -40, -35, 6, 81, -18, -46, 17, 11, 2},          \
     {5, 45, 13, -49, -21, 7, -13, 19, -1, 27, -4, 37, 29, -5, -82, -11}},          \
}
/* clang-format on */

typedef struct rq_trellis {
    unsigned bits;
    const int8_t (*tables)[16];

    /* The rest are the encoder's. */
    float deviation; /* in levels, of the Gaussian that the tables serve best */
    int fineness;    /* the search counts in this fraction of a level */
    float noise;     /* that it leaves on a unit Gaussian */
} rq_trellis;

extern const rq_codec rq_trellis2, rq_trellis3, rq_trellis4, rq_trellis5, rq_trellis6;
extern const rq_rounder rq_trellis_rounder;

static inline size_t rq_stream_words(unsigned bits) {
    return RQ_STREAM / 32 * bits;
}

static inline int rq_window_level(const rq_trellis *trellis, unsigned window) {
    const unsigned ends = window ^ window >> RQ_LAST_NIBBLE;
    return trellis->tables[0][(ends ^ window >> RQ_FIRST_TAP) & 15] +
           trellis->tables[1][(ends ^ window >> RQ_SECOND_TAP) & 15];
}

/* Where the value at a place in the ring lies among its stream's columns. */
static inline size_t rq_ring_column(size_t place) {
    const size_t stretch = place / RQ_STREAM_STEPS;
    return place % RQ_STREAM_STEPS * RQ_STRETCHES + stretch % 2 * 4 + stretch / 2;
}

static inline uint32_t *rq_trellis_stream(const rq_band *band, size_t row, size_t stream) {
    return (uint32_t *)band->parts[0] + (row * rq_ceil_div(band->cols, RQ_STREAM) + stream) *
                                            rq_stream_words(band->encoding.codec->trellis->bits);
}

/* Both are bf16. */
static inline uint16_t *rq_trellis_row_scales(const rq_band *band) {
    return (uint16_t *)band->parts[1];
}

static inline uint16_t *rq_trellis_column_scales(const rq_band *band) {
    return (uint16_t *)band->parts[2];
}

/* The first `count` levels of a stream, in the order of their columns. */
void rq_stream_levels(const rq_trellis *trellis, const uint32_t *words, size_t count,
                      float *levels);
void rq_trellis_decode(const rq_band *band, float *values, rq_isa isa);

/* Sets the column scales. A column gets finer levels the more energy its inputs have, and the
 * smaller its weights' variance is. Either array may be NULL, and else holds no zero. */
void rq_trellis_fit_columns(const rq_band *band, const float *energies, const float *variances);

/* What the weights and the inputs of each column are multiplied by before they are rotated. */
void rq_trellis_factors(const rq_band *band, float *for_weights, float *for_inputs);

/* The scale for a row that is rotated already. */
uint16_t rq_trellis_fit_row(const rq_trellis *trellis, const float *rotated, size_t cols);

/* Encodes a band from its own values, and from `energies` as above. It fails only for memory. */
bool rq_trellis_encode(const rq_band *band, const float *values, const float *energies,
                       rq_scratch *scratch, rq_isa isa, rq_error *error);
