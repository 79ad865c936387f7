/* Choosing the next token from logits. */
#pragma once

#include <stddef.h>
#include <stdint.h>

typedef struct rq_sampling {
    float temperature;        /* 0 takes the first of the largest logits */
    uint32_t top_k;           /* 0 keeps all */
    float top_p;              /* 1 keeps all */
    float min_p;              /* 0 keeps all */
    float repetition_penalty; /* 0 and 1 do nothing */
    const uint32_t *seen; /* NULL, or bit i % 32 of word i / 32 says that logit i is penalized */
} rq_sampling;

/* The penalty divides a positive logit and multiplies a negative one, whatever the temperature.
 *
 * It then keeps the top_k likeliest tokens, of those the fewest that hold top_p of their
 * probability, and of those the ones that are at least min_p times as likely as the first. Tokens
 * that tie are kept together, so each step is a threshold and needs no sorting. `draw`, in [0, 1),
 * picks among them in the order of their ids.
 *
 * Overwrites the logits. Returns -1 if one is NaN or the largest is not finite. */
int32_t rq_sample(float *logits, size_t vocabulary, const rq_sampling *sampling, float draw);
