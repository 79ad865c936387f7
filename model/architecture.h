/* The sizes and constants of a model that we can run, from its config. */
#pragma once

#include "base/json.h"

enum {
    RQ_MAX_LAYERS = 1024,
    RQ_MAX_HEAD_DIM = 512,
    RQ_MAX_EXPERTS = 1024,
    RQ_MAX_ROUTES = 32,
    RQ_MAX_TAPS = 8,
};

/* A layer is attention or a delta net, and then a dense block or a mixture of experts. */
typedef struct rq_layer_kind {
    bool delta, mixture;
} rq_layer_kind;

typedef struct rq_mixture_sizes {
    size_t experts, routes; /* a token takes `routes` of the experts; both are 0 in a dense model */
    size_t width, shared_width;
    bool renormalize; /* the chosen experts' probabilities */
} rq_mixture_sizes;

typedef struct rq_delta_sizes {
    size_t layers;
    size_t key_heads, value_heads; /* the first divides the second */
    size_t key_dim, value_dim, taps;
    size_t channels; /* of the convolution: all queries, all keys, then all values */
} rq_delta_sizes;

typedef struct rq_architecture {
    size_t layers, hidden, intermediate; /* the last is 0 where no block is dense */
    size_t vocabulary, candidates;       /* the embedding's rows, and the head's */
    size_t attention_layers;
    size_t heads, kv_heads, head_dim; /* kv_heads divides heads */
    size_t max_context;
    bool is_windowed; /* so that max_context is the sliding window */
    float norm_epsilon;
    bool qkv_bias, output_bias, feed_forward_bias, head_norms;
    bool gated_attention; /* each query head is followed by a gate for its result */
    bool centred_norms;   /* their weights are stored less one */

    /* Element i of a head turns with element i + rotary_dim / 2, through the f32 product of the
     * position and frequency i. Both are then multiplied by the gain. The rest stay as they are. */
    size_t rotary_dim;
    float rope_frequencies[RQ_MAX_HEAD_DIM / 2];
    float rope_gain, rope_theta;

    rq_mixture_sizes mixture;
    rq_delta_sizes delta;
    rq_layer_kind kinds[RQ_MAX_LAYERS];
} rq_architecture;

/* An architecture, activation, rope type or other setting that we do not run is refused by name. */
bool rq_architecture_read(rq_architecture *architecture, const cJSON *config, rq_error *error);

/* Only what decides which tensors there are, and their shapes. */
bool rq_architecture_read_sizes(rq_architecture *architecture, const cJSON *config,
                                rq_error *error);

/* Every how many layers there is attention, or 0 where that is not regular. */
size_t rq_attention_interval(const rq_architecture *architecture);

/* From one head to the next in the query projection's outputs. */
static inline size_t rq_query_stride(const rq_architecture *architecture) {
    return architecture->head_dim * (architecture->gated_attention ? 2 : 1);
}
