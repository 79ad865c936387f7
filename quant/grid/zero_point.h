/* int4:asym: int4 whose offset is always −z · s for a whole z from 0 to 15, so that a weight is
 * (q − z) · s. It is stored and decoded as int4 is. int4:sym shares its calibration. */
#pragma once

#include "quant/grid/offset.h"
#include "quant/rounder.h"

enum { RQ_INT4_TOP = 15 };

RQ_DECLARE_SIMD(extern const rq_kernels, rq_zero_point);

/* A rounder's `fit`, from the block's `rows`. All give the same bits. */
typedef void rq_zero_point_fitter(const rq_row_block *block, const float *weights);
RQ_DECLARE_SIMD(rq_zero_point_fitter, rq_fit_zero_points);

extern const rq_rounder rq_zero_point_rounder;

#define RQ_LIKE_INT4                                                               \
    .name = "int4", .option_kind = RQ_GROUP_OPTION, .default_option = 128,         \
    .parts = {{".q4", RQ_U8, RQ_PER_WEIGHT, 4}, {".sm", RQ_F16, RQ_PER_GROUP, 2}}, \
    .decodes_as = &rq_int4, .rounder = &rq_zero_point_rounder, .grid = rq_offset_grid
