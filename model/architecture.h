/* The sizes and constants of a model that we can run, from its config. */
#pragma once

#include "base/json.h"

enum {
    RQ_MAX_LAYERS = 1024,
    RQ_MAX_WIDTH = 1 << 20,
    RQ_MAX_ITEMS = 1 << 30, /* tokens, or positions */
    RQ_MAX_HEADS = 4096,
    RQ_MAX_HEAD_DIM = 576, /* a latent of 512, and its key of 64 */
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

    /* 0, or the longest context that keeps these frequencies: see rq_rope_fit_context. */
    size_t short_context;
    float long_frequencies[RQ_MAX_HEAD_DIM / 2];
} rq_rope;

/* Of a layer's keys and values. Its queries are as long. */
typedef struct rq_heads {
    size_t count, dim;
} rq_heads;

/* A layer is attention or a delta net, and then a dense block or a mixture of experts. */
typedef struct rq_layer_kind {
    bool delta, mixture;
    uint8_t rope;    /* which of the architecture's */
    uint32_t window; /* a query sees this many positions, its own the last; 0 sees all */

    bool keys_are_values; /* one projection gives both, before their norms */
    bool borrows;         /* it has no keys and values of its own, and reads the lender's */
    uint16_t lender;

    /* rq_architecture_complete gives these the architecture's, unless a family has set them. */
    rq_heads kv;
    uint32_t intermediate;
    uint16_t cache; /* the number of the one that it reads, or of its delta net's state */
    bool lends;
    uint32_t lent_at; /* where lent keys, and then values, lie in what a token carries */
} rq_layer_kind;

/* A token takes the experts with the largest scores, which also weigh their results. */
typedef struct rq_mixture_sizes {
    size_t experts, routes; /* a token takes `routes` of the experts; both are 0 in a dense model */
    size_t width, shared_width;
    bool renormalize; /* the chosen experts' scores, so that they add up to 1 */
    float scale;      /* of the scores, after that */

    /* A score is then the logit's sigmoid rather than its softmax, and has a bias for the choice
     * alone. The experts are in equal groups, and only those of the `kept_groups` compete whose two
     * best add up to the most. */
    bool sigmoid;
    size_t groups, kept_groups;

    bool shared_gate; /* a sigmoid weighs the shared expert */
    bool biased;      /* the router and each expert's projections */
    /* The shared expert is the layer's dense block. It and the routed experts each have a norm
     * before and after, the router has its own, and each expert has a scale. */
    bool beside_dense;
} rq_mixture_sizes;

/* Latent attention caches one head for all queries: a key of `rope_dim`, then a latent of `rank`.
 * Each query's plain part is projected up to the latent's space, and its result down from there.
 * So the architecture has one KV head, of rope_dim + rank. All are 0 in other attention. */
typedef struct rq_latent_sizes {
    size_t rank, query_rank;    /* the second is 0 where the queries have one projection */
    size_t plain_dim, rope_dim; /* of a query head, in that order */
    size_t value_dim;
} rq_latent_sizes;

/* Of both latents' norms, whatever the config says. */
#define RQ_LATENT_EPSILON 1e-6f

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
    size_t attention_layers;             /* those with a cache of their own */
    size_t heads, kv_heads, head_dim;    /* kv_heads divides heads */
    size_t max_context;

    float embedding_scale;
    float residual_scale, logit_scale; /* of each block's result, and of the head's */
    size_t learned_positions; /* the rows of a table that is added to the scaled embeddings, or 0 */

    rq_norm_type norm_type; /* of the stream; a head's norm is always RMS */
    float norm_epsilon;
    bool centred_norms; /* their weights are stored less one */
    bool post_norms;    /* a block's result is normed before it is added */
    bool raw_inputs;    /* a block has no norm before it */

    bool qkv_bias, output_bias, head_norms;
    bool whole_norms;      /* those norms of queries and keys run across all heads at once */
    bool value_norms;      /* each value head is normed, with no weights */
    bool sinks;            /* each head has a score that joins its softmax, and has no value */
    bool gated_attention;  /* each query head is followed by a gate for its result */
    float attention_scale; /* of a query's product with a key */
    rq_rope ropes[RQ_MAX_ROPES];

    rq_activation activation;
    bool gated_feed_forward; /* activation(gate x) * up x, or else activation(up x) */
    bool feed_forward_bias;
    /* Unless the limit is 0, a gated block gives g * sigmoid(alpha * g) * (u + 1), where g is at
     * most the limit and u within it. */
    float swiglu_limit, swiglu_alpha;

    /* 0, or the size of the input that each layer gets from the token: see rq_layer_end. */
    size_t layer_input;
    bool layer_scales; /* each layer ends by scaling the stream */

    /* A cap c turns x into c * tanh(x / c), and 0 leaves it. Scores are scaled first. */
    float attention_cap, logit_cap;

    bool int8_cache; /* the user's choice, and no family's: see rq_round_head */

    rq_mixture_sizes mixture;
    rq_delta_sizes delta;
    rq_latent_sizes latent;
    rq_layer_kind kinds[RQ_MAX_LAYERS];

    /* From rq_architecture_complete. */
    struct {
        size_t head_dim, keys, intermediate; /* `keys` is of all a layer's KV heads */
    } widest;
    /* The floats that a token carries from layer to layer beside the residual stream: each layer's
     * input, and then the keys and values that are lent. */
    size_t carried;
} rq_architecture;

/* An architecture, activation, rope type or other setting that we do not run is refused by name.
 * The config must outlive the result. */
bool rq_architecture_read(rq_architecture *architecture, const cJSON *config, rq_error *error);

/* Only what decides which tensors there are, and their shapes. */
bool rq_architecture_read_structure(rq_architecture *architecture, const cJSON *config,
                                    rq_error *error);

/* For an architecture that is filled in by hand. Reading does this. */
void rq_architecture_complete(rq_architecture *architecture);

/* Those of the layers that use a cache. */
rq_heads rq_cached_heads(const rq_architecture *architecture, size_t cache);

/* The values that a sequence caches for each position, as keys. It has as many again as values. */
size_t rq_cached_keys(const rq_architecture *architecture);

/* As transformers spells it. */
const char *rq_activation_name(rq_activation activation);

/* That of the layers which have one, or 0. */
size_t rq_sliding_window(const rq_architecture *architecture);

/* Every how many layers there is attention, or 0 where that is not regular. */
size_t rq_attention_interval(const rq_architecture *architecture);

/* From one head to the next in the query projection's outputs. */
static inline size_t rq_query_stride(const rq_architecture *architecture, size_t head_dim) {
    return head_dim * (architecture->gated_attention ? 2 : 1);
}

/* A token's row of a stream that is held between layers: the residual, then what it carries. */
static inline size_t rq_stream_width(const rq_architecture *architecture) {
    return architecture->hidden + architecture->carried;
}
