/* Calibration on GGUF's own grids. A block's scales are fitted as the solver reaches it, so that
 * they suit the very values that are then rounded. */
#pragma once

#include "quant/rounder.h"

/* For the types whose blocks hold 32 values, and 256. */
extern const rq_rounder rq_gguf_rounder_32, rq_gguf_rounder_256;

/* A group's place in a row block's `scales`. Its codes there are levels. */
typedef struct rq_gguf_lanes {
    rq_lanes scale, min;
    rq_lanes d, dmin; /* of its block */
} rq_gguf_lanes;

static inline rq_gguf_lanes *rq_gguf_lanes_at(const rq_row_block *block, size_t col) {
    return (rq_gguf_lanes *)block->scales + col / block->group;
}

/* Each of these has only `fit`, `round` and `refit`, and all give the same bits. */
extern const rq_rounder rq_gguf_steps;
RQ_DECLARE_SIMD(extern const rq_rounder, rq_gguf_steps);
