/* Choosing the next token from logits. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef struct rq_sampling {
    float temperature; /* 0 takes the first of the largest logits */
    uint32_t top_k;    /* 0 keeps all */
    float top_p;       /* 1 keeps all */
} rq_sampling;

/* Keeps the top_k likeliest tokens, and of those the fewest that hold top_p of their probability.
 * Tokens that tie are kept together, so both steps are thresholds and need no sorting. `draw`, in
 * [0, 1), then picks among them in the order of their ids.
 *
 * Overwrites the logits. Returns -1 if one is NaN or the largest is not finite. */
int32_t rq_sample(float *logits, size_t vocabulary, const rq_sampling *sampling, float draw);
