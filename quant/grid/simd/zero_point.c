#include "quant/grid/zero_point_fit.h"

void RQ_SIMD(rq_fit_zero_points)(const rq_row_block *block, const float *weights) {
    fit_weighted(block, weights);
}

const rq_kernels RQ_SIMD(rq_zero_point) = {
    .decode = RQ_SIMD(rq_offset_decode), .fit = fit, .round = RQ_SIMD(rq_offset_round)};
