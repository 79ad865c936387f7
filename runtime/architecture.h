/* The sizes and constants of a model that we can run, from its config. */
#pragma once

#include "base/json.h"

enum { RQ_MAX_HEAD_DIM = 512 };

typedef struct rq_architecture {
    size_t layers, hidden, intermediate, vocabulary;
    size_t heads, kv_heads, head_dim; /* kv_heads divides heads, and head_dim is even */
    size_t max_context;
    float norm_epsilon;
    bool qkv_bias, output_bias, feed_forward_bias, head_norms;

    /* Element i of a head turns with element i + head_dim / 2, through the f32 product of the
     * position and frequency i. Both are then multiplied by the gain. */
    float rope_frequencies[RQ_MAX_HEAD_DIM / 2];
    float rope_gain;
} rq_architecture;

/* An architecture, activation or rope type that we do not run is refused by name. */
bool rq_architecture_read(rq_architecture *architecture, const cJSON *config, rq_error *error);
