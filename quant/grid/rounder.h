/* Calibration on evenly spaced grids, for any codec that has a lattice, `grid` and an encoder. */
#pragma once

#include "quant/rounder.h"

/* For grids with an offset, which need `set_grid` too, and groups of at most RQ_MAX_GROUP. */
extern const rq_rounder rq_offset_grid_rounder;

/* For grids that are centred on zero. It leaves the scales to the codec's own search, which weighs
 * all columns alike. */
extern const rq_rounder rq_centred_grid_rounder;

/* The same with another `store`, which may begin with rq_grid_store. */
#define RQ_CENTRED_GRID_ROUNDER(own_store)                                              \
    {                                                                                   \
        .round_cols = 1, .scales_per_group = 2, .ignores_weights = true,                \
        .largest = rq_grid_largest, .fit = rq_grid_fit_centred, .round = rq_grid_round, \
        .store = (own_store)                                                            \
    }

float rq_grid_largest(rq_encoding encoding);
void rq_grid_fit_centred(const rq_row_block *block, size_t first, size_t count,
                         const rq_lanes *values, const float *weights);
void rq_grid_round(const rq_row_block *block, size_t col, rq_lanes *values);
/* The first is for a band that has its scales already. */
void rq_grid_store(const rq_row_block *block);
void rq_grid_store_with_grids(const rq_row_block *block);
