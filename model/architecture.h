/* The sizes and constants of a model that we can run, from its config. */
#pragma once

#include "base/json.h"

enum {
    RQ_MAX_LAYERS = 1024,
    RQ_MAX_WIDTH = 1 << 20,
    RQ_MAX_ITEMS = 1 << 30, /* tokens, or positions */
    RQ_MAX_HEADS = 4096,
    RQ_MAX_HEAD_DIM = 512,
    RQ_MAX_EXPERTS = 1024,
    RQ_MAX_ROUTES = 32,
    RQ_MAX_TAPS = 8,
    RQ_MAX_ROPES = 2,
};

typedef struct rq_family rq_family;

typedef enum rq_norm_type {
    RQ_RMS_NORM,
    RQ_LAYER_NORM, /* takes the mean away first, and has a bias */
} rq_norm_type;

typedef enum rq_activation {
    RQ_SILU,
    RQ_GELU_TANH, /* transformers' gelu_new and gelu_pytorch_tanh */
} rq_activation;

/* That GELU is x / 2 * (1 + tanh(slope * (x + cubic * x³))). */
#define RQ_GELU_SLOPE 0.7978845608f
#define RQ_GELU_CUBIC 0.044715f

/* Element i of a head turns with element i + dim / 2, through the f32 product of the position and
 * frequency i. Both are then multiplied by the gain. The rest stay as they are. */
typedef struct rq_rope {
    size_t dim;    /* 0 turns nothing */
    bool adjacent; /* pair i is elements 2i and 2i + 1 instead */
    float frequencies[RQ_MAX_HEAD_DIM / 2];
    float gain, theta;
    const cJSON *settings; /* of its scaling, in the config; may be NULL */
} rq_rope;

/* A layer is attention or a delta net, and then a dense block or a mixture of experts. */
typedef struct rq_layer_kind {
    bool delta, mixture;
    uint8_t rope;    /* which of the architecture's */
    uint32_t window; /* a query sees this many positions, its own the last; 0 sees all */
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
    const rq_family *family;
    size_t layers, hidden, intermediate; /* the last is 0 where no block is dense */
    size_t vocabulary, candidates;       /* the embedding's rows, and the head's */
    size_t attention_layers;
    size_t heads, kv_heads, head_dim; /* kv_heads divides heads */
    size_t max_context;

    float embedding_scale;
    size_t learned_positions; /* the rows of a table that is added to the scaled embeddings, or 0 */

    rq_norm_type norm_type; /* of the stream; a head's norm is always RMS */
    float norm_epsilon;
    bool centred_norms; /* their weights are stored less one */
    bool post_norms;    /* a dense block's or attention's result is normed before it is added */

    bool qkv_bias, output_bias, head_norms;
    bool gated_attention;  /* each query head is followed by a gate for its result */
    float attention_scale; /* of a query's product with a key */
    rq_rope ropes[RQ_MAX_ROPES];

    rq_activation activation;
    bool gated_feed_forward; /* activation(gate x) * up x, or else activation(up x) */
    bool feed_forward_bias;

    /* A cap c turns x into c * tanh(x / c), and 0 leaves it. Scores are scaled first. */
    float attention_cap, logit_cap;

    rq_mixture_sizes mixture;
    rq_delta_sizes delta;
    rq_layer_kind kinds[RQ_MAX_LAYERS];
} rq_architecture;

/* An architecture, activation, rope type or other setting that we do not run is refused by name.
 * The config must outlive the result. */
bool rq_architecture_read(rq_architecture *architecture, const cJSON *config, rq_error *error);

/* Only what decides which tensors there are, and their shapes. */
bool rq_architecture_read_structure(rq_architecture *architecture, const cJSON *config,
                                    rq_error *error);

/* As transformers spells it. */
const char *rq_activation_name(rq_activation activation);

/* That of the layers which have one, or 0. */
size_t rq_sliding_window(const rq_architecture *architecture);

/* Every how many layers there is attention, or 0 where that is not regular. */
size_t rq_attention_interval(const rq_architecture *architecture);

/* From one head to the next in the query projection's outputs. */
static inline size_t rq_query_stride(const rq_architecture *architecture) {
    return architecture->head_dim * (architecture->gated_attention ? 2 : 1);
}
