/* Drama 3's rule for sampling, which keeps fewer rows than rq_sample's. */
#pragma once

#include "runtime/sampler.h"

typedef struct rq_candidate {
    double weight;
    int32_t row;
} rq_candidate;

/* Keeps the likeliest row, and any of the top_k that, with those before it, holds at most top_p of
 * the probability of all rows. `uniform`, in [0, 1), picks among them from the likeliest on.
 *
 * `scratch` has room for `count`. Returns -1 if a logit is not finite. */
int32_t rq_speech_draw(const float *logits, size_t count, const rq_sampling *sampling,
                       double uniform, rq_candidate *scratch);
