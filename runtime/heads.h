/* What the back ends on the host do to attention's heads, between its projections and its scores.
 * `turns` are the token's, from rq_rope_turns. */
#pragma once

#include "runtime/host.h"

static inline bool rq_fills_cache(const rq_attention *attention) {
    return attention->key.weight || attention->carries;
}

/* The norms that run across all of a token's heads, in a model that has them. */
void rq_norm_whole(const rq_architecture *a, const rq_attention *attention, float *queries,
                   float *keys);

void rq_finish_query(const rq_architecture *a, const rq_attention *attention, const float *turns,
                     float *query);

/* Makes a token's key and value of one head what the cache is to hold. */
void rq_finish_key(const rq_architecture *a, const rq_attention *attention, const float *turns,
                   size_t head, float *key, float *value, float *carried);

/* Lays out latent attention's one key from a token's projection: the part to turn, then the normed
 * latent. */
void rq_latent_key(const rq_latent_sizes *sizes, const rq_latent *weights, float *key,
                   const float *projected);

/* What a head's sink adds to the sum of exp(score − largest). */
static inline float rq_sunk(const rq_attention *attention, size_t head, float largest) {
    return attention->sinks ? expf(attention->sinks[head] - largest) : 0;
}

/* A head's key or value as an 8-bit cache holds it: codes up to ±127, times the scale that it
 * returns. That is NaN unless all of the head is finite. */
float rq_round_head(int8_t *codes, const float *head, size_t dim);
