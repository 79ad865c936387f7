/* An encoding's row of traits, which its file defines and traits.c lists. Outside quant/, only code
 * that handles the codes or the grids themselves needs it; the rest goes through encoding.h and
 * band.h. */
#pragma once

#include "base/arith.h"
#include "base/half.h"
#include "quant/carry.h"
#include "quant/traits.h"

typedef struct rq_part_layout {
    const char *suffix;
    rq_dtype dtype;
    enum {
        RQ_PER_WEIGHT, /* `size` bits for each weight */
        RQ_PER_GROUP,  /* `size` values for each group of a row */
        RQ_PER_ROW,    /* one value for each row */
        RQ_PER_TILE,   /* one value for each `size` × `size` weights */
        RQ_PER_BLOCK,  /* `size` values for each of the codec's blocks */
        RQ_PER_STREAM, /* `size` values for each of a trellis's streams, the last of which is padded
                        */
        RQ_PER_COLUMN, /* one value for each column of a matrix */
    } kind;
    unsigned size;
} rq_part_layout;

/* Columns [begin, end) of one row of a band. A SIMD kernel gets a span from 0 to a multiple of
 * RQ_SIMD_STEP, and the reference gets the rest, so that only the reference has ragged ends. */
typedef struct rq_span {
    size_t row, begin, end;
} rq_span;

enum { RQ_SIMD_STEP = 32 };

/* Encoding is two steps: `fit` chooses a band's scales, and `round` finds the codes for the scales
 * that `fit` or `set_grid` left there. A codec that stores its scales and codes together has
 * `encode`, which does both, in place of `fit`. One that has no `round` can only be read. A span's
 * `values` point at the start of its row. */
typedef struct rq_kernels {
    void (*decode)(const rq_band *band, rq_span span, float *values);
    void (*fit)(const rq_band *band, const float *values, rq_method method);
    void (*round)(const rq_band *band, rq_span span, const float *values);
    void (*encode)(const rq_band *band, const float *values, rq_method method);
} rq_kernels;

enum { RQ_MIN_GROUP = 32, RQ_MAX_GROUP = 128, RQ_MAX_MAGNITUDE = 255 };

/* The options with which a codec is a candidate, from the fewest bits up. */
typedef struct rq_offer {
    size_t count;
    unsigned options[3];
} rq_offer;

/* clang-format off */
#define RQ_EVERY_GROUP {3, {128, 64, 32}}
/* clang-format on */

struct rq_codec {
    const char *name;
    const char *variant; /* NULL, or what follows the option in the name */
    enum { RQ_NO_OPTION, RQ_GROUP_OPTION, RQ_MAGNITUDE_OPTION, RQ_DTYPE_OPTION } option_kind;
    unsigned default_option;
    rq_offer offers[RQ_PURPOSES];

    rq_part_layout parts[RQ_MAX_PARTS];
    unsigned block;                   /* 0, or the columns of a block, where rows hold whole ones */
    const rq_codec *decodes_as;       /* NULL, or the codec whose parts and decoder it shares */
    const struct rq_gguf_type *gguf;  /* NULL unless GGUF stores these very bytes */
    const struct rq_trellis *trellis; /* NULL, or its code, which takes the place of `kernels` */

    /* An engine holds a bf16 model's scales in bf16, so some rows have a twin whose scales and
     * offsets both types hold. Those use so many fewer of f16's binary digits. */
    const rq_codec *for_bf16;
    unsigned spared_digits;

    /* The first is the reference, which also serves for whatever the others lack. */
    const rq_kernels *kernels[RQ_ISA_COUNT];
    const struct rq_rounder *rounder; /* NULL unless it can be calibrated */
    /* NULL, or gives a band the scale that whole matrices share, from their largest magnitude. It
     * comes before `fit`. */
    void (*set_peak)(const rq_band *band, float peak);

    /* For values on evenly spaced grids; each may be NULL. Codes are carried from a codec that has
     * the first two, and to one that has the first three. */
    rq_lattice (*lattice)(rq_encoding encoding);
    rq_grid (*grid)(const rq_band *band, size_t row, size_t col);
    void (*set_grid)(const rq_band *band, size_t row, size_t col, rq_grid grid);
    /* A byte for each column, signed if the first part is. The width is a multiple of 32. */
    void (*read_codes)(const rq_band *band, size_t row, uint8_t *codes);
};

/* For a codec without `encode`: chooses a band's scales, and leaves its codes in any state. */
void rq_fit(const rq_band *band, const float *values, rq_method method, rq_isa isa);
/* Finds the codes for scales that are already in the band. */
void rq_round(const rq_band *band, const float *values, rq_isa isa);

/* An option's low bits are its group, where it has one. */
enum { RQ_GROUP_BITS = 24 };

static inline size_t rq_group_in(unsigned option) {
    return option & ((1U << RQ_GROUP_BITS) - 1);
}

/* The helpers below are the arithmetic that the reference encoders share. grid/simd/scale.h mirrors
 * them lane by lane. */

/* The nearest whole number in [low, high]. NaN becomes `low`. */
static inline float rq_nearest_code(float x, float low, float high) {
    x = x > low ? x : low;
    return rintf(x < high ? x : high);
}

/* A scale of zero gives codes of zero. */
static inline float rq_inverse(float scale) {
    return 0 < fabsf(scale) ? 1 / scale : 0;
}

enum { RQ_BF16_SPARES = 3, RQ_F16_SHIFT = 13 }; /* the second: f32's digits less f16's */

/* Rounds off the last digits of a value that f16 holds. */
static inline float rq_shortened(float half, unsigned spared) {
    const uint32_t unit = 1U << (RQ_F16_SHIFT + spared);
    return rq_bits_float((rq_float_bits(half) + unit / 2) & -unit);
}

static inline float rq_storable_offset(float offset, unsigned spared) {
    return rq_shortened(rq_round_to_f16(offset), spared);
}

/* The f16 for a scale that is not negative. A subnormal has too few digits to round down: that
 * would clip the largest values, or lose the group. */
static inline float rq_storable_scale(float scale, unsigned spared) {
    const bool is_subnormal = scale < RQ_F16_MIN_NORMAL;
    return rq_storable_offset(is_subnormal ? ceilf(scale * 0x1p24f) * RQ_F16_MIN_SUBNORMAL : scale,
                              spared);
}

static inline unsigned rq_spared_digits(const rq_band *band) {
    return band->encoding.codec->spared_digits;
}

static inline size_t rq_group_count(const rq_band *band) {
    return rq_ceil_div(band->cols, rq_group_in(band->encoding.option));
}

static inline void rq_extremes(const float *x, size_t size, float *low, float *high) {
    *low = INFINITY;
    *high = -INFINITY;
    for (size_t k = 0; k < size; k++) {
        *low = x[k] < *low ? x[k] : *low;
        *high = x[k] > *high ? x[k] : *high;
    }
}
