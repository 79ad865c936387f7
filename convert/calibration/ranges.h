/* How far a projection's inputs reach on the text, and the keys or values that it gives. An engine
 * that rounds those needs a scale for them beforehand. */
#pragma once

#include "base/error.h"

/* Starts zeroed, and stays so for a tensor that does not run. */
typedef struct rq_ranges {
    float input_peak, cache_peak;
    double input_sum, input_count; /* of magnitudes */
} rq_ranges;

void rq_ranges_add(rq_ranges *ranges, const float *inputs, size_t count);

/* NVFP4's, by which the inputs' block scales are multiplied. */
float rq_input_global_scale(const rq_ranges *ranges);
/* FP8's, by which the keys or the values are divided. */
float rq_cache_scale(const rq_ranges *ranges);
