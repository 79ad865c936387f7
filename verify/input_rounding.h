/* What a GGUF type costs by the way llama.cpp rounds its inputs: to 8 bits, with one scale for as
 * many values as the type's block. An outlier coarsens all that share its scale, so in GPT-2 a
 * head in any K-quant loses far more by its inputs than by its weights. */
#pragma once

#include "base/dense.h"
#include "verify/allocation.h"
#include "verify/surrogate.h"

/* Adds to each of a curve's `points` the noise of weights that would do as much harm. `inputs` is a
 * copy of those that made the surrogate, and is overwritten. */
bool rq_add_input_noise(rq_curve *curve, size_t points, const rq_surrogate *surrogate,
                        rq_dense inputs, rq_error *error);
