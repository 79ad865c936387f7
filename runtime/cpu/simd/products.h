#pragma once

#include "base/simd/vector.h"
#include "runtime/cpu/kernels.h"

extern rq_product *const RQ_SIMD(rq_products)[RQ_PANEL_KINDS];

rq_product RQ_SIMD(rq_multiply_floats), RQ_SIMD(rq_multiply_shorts), RQ_SIMD(rq_multiply_streams);
rq_product RQ_SIMD(rq_add_outliers_rests);

void RQ_SIMD(rq_dequantize_block)(const rq_panels *panels, size_t panel, size_t block,
                                  float *columns);

/* Adds the products of some unpacked blocks with all but the last of an odd number of inputs. */
void RQ_SIMD(rq_multiply_stretch)(const rq_panels *stretch, const rq_inputs *inputs, float *outputs,
                                  size_t stride);

void RQ_SIMD(rq_round_input)(const rq_inputs *input);
void RQ_SIMD(rq_round_evenly)(const rq_inputs *input);
void RQ_SIMD(rq_round_to_shorts)(const rq_inputs *input);
