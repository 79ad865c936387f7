/* Carrying codes over: where the source's grid fits the target's, the target takes the source's
 * scales instead of fitting its own, and rounding then finds the same codes again. */
#pragma once

#include "quant/band.h"

typedef enum rq_anchor {
    RQ_SIGNED,     /* code · scale, for codes from −2^(bits − 1) */
    RQ_ZERO_POINT, /* (code − zero) · scale, with a whole zero among the codes */
    RQ_OFFSET,     /* code · scale + offset */
} rq_anchor;

/* The kind of evenly spaced grid that all of an encoding's values lie on. */
typedef struct rq_lattice {
    size_t group;  /* columns that share a grid; 0 for a whole row */
    unsigned bits; /* 0 where there is no such grid */
    rq_anchor anchor;
} rq_lattice;

rq_lattice rq_lattice_of(rq_encoding encoding);
/* How many of such a grid's points are used. Where that is odd, the middle one is zero. */
unsigned rq_levels_of(rq_encoding encoding);

/* One group's grid: lowest + i · scale, for i below 2^bits. The scale may be negative. */
typedef struct rq_grid {
    float scale, lowest;
} rq_grid;

/* Whether the grids fit. The values then stay the same wherever f16 holds the scales and offsets,
 * which only measuring tells. */
bool rq_carries(rq_encoding from, rq_encoding to);

/* The smallest encoding that `from` carries to with no offset of its own making, or else f32. */
rq_encoding rq_fitting_encoding(rq_encoding from);

/* Like rq_encode. `values` are those of `from`, which has the same rows. */
void rq_carry(const rq_band *to, const rq_band *from, const float *values, rq_isa isa);
