/* What an engine rounds besides the weights, as a checkpoint's config tells it to. Only the
 * reference back end does the same, for a matrix whose tensor has a `rounding`. */
#pragma once

#include "formats/checkpoint.h"

typedef struct rq_rounding {
    enum {
        RQ_EXACT_INPUTS,
        RQ_INT8_INPUTS,
        RQ_FP8_INPUTS,
        RQ_NVFP4_INPUTS,
        RQ_MXFP4_INPUTS
    } inputs;
    size_t group;        /* of the inputs that share a scale */
    const float *scales; /* NULL, or for each matrix its stored scale, or NVFP4's global one */
    float cache_scale;   /* 0, or of the FP8 in which its keys or values are kept */
} rq_rounding;

/* One row of inputs to a matrix. `to` may be `from`. */
void rq_round_inputs(const rq_rounding *rounding, size_t matrix, float *to, const float *from,
                     size_t count);

/* Takes NULL. */
void rq_round_for_cache(const rq_rounding *rounding, float *values, size_t count);
