/* How llama.cpp rearranges a Hugging Face model: facts that hold in both directions. */
#pragma once

#include "base/arith.h"
#include "model/family.h"

/* What llama.cpp multiplies by "rope.scaling.attn_factor" under YaRN. */
double rq_gguf_yarn_gain(double factor);

/* LongRoPE's two lists. */
#define RQ_GGUF_SHORT_FACTORS "rope_factors_short.weight"
#define RQ_GGUF_LONG_FACTORS "rope_factors_long.weight"

/* The divisor of a pair that a proportional rope leaves still. */
#define RQ_GGUF_STILL 1e30f

/* A change to each value, and its reverse. NULL where the changes have none. */
typedef struct rq_gguf_folding {
    float (*fold)(float), (*undo)(float);
} rq_gguf_folding;

const rq_gguf_folding *rq_gguf_folding_of(unsigned changes);

/* Each is zero where the metadata does not say. */
typedef struct rq_gguf_sizes {
    size_t heads, kv_heads, head_dim;
    size_t key_heads, value_heads, value_dim; /* of the delta net */
    size_t latent_value_dim;
} rq_gguf_sizes;

rq_gguf_sizes rq_gguf_sizes_of(const rq_architecture *a);

/* `move` is one of RQ_GGUF_MOVES. Sets order[i] to where GGUF has Hugging Face's row or column i,
 * or returns false if `count` of them do not fit the sizes. */
bool rq_gguf_order(unsigned move, const rq_gguf_sizes *sizes, size_t count, uint32_t *order);
