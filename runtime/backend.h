/* A back end is a table of coarse operations. forward.c calls them in order, and each back end
 * fuses what it likes inside one. */
#pragma once

#include "base/dense.h"
#include "base/observer.h"
#include "formats/tensor.h"
#include "model/architecture.h"
#include "runtime/sampler.h"

/* Each back end has its own definition of these. A device holds the weights, and the activations
 * that one operation leaves for the next. */
typedef struct rq_device rq_device;
typedef struct rq_matrix rq_matrix;
typedef struct rq_stack rq_stack; /* a matrix for each expert */
typedef struct rq_cache rq_cache; /* one sequence's keys, values and recurrent state */

typedef struct rq_placement rq_placement;

/* Here and below, floats lie in the device's memory. */
typedef struct rq_linear {
    const rq_matrix *weight;
    const float *bias; /* or NULL */
} rq_linear;

/* One with no weight leaves its input as it is. */
typedef struct rq_norm {
    const float *weight, *bias; /* only a LayerNorm has the second */
} rq_norm;

typedef struct rq_embedding {
    const rq_matrix *tokens;
    const rq_matrix *positions; /* NULL unless they are learned */

    /* Where layers have inputs of their own, each is (norm(p / √hidden) + t * √size) / √2. The
     * projection of the scaled embedding gives p for all layers, and the table's row gives t. */
    const rq_matrix *layer_table, *layer_projection;
    const float *layer_norm;
} rq_embedding;

/* What latent attention has besides. Its `key` gives the latent and then the part that rope turns,
 * its `query` reads the normed result of `query_down` if there is one, and it has no `value`. */
typedef struct rq_latent {
    rq_linear query_down;
    const float *query_norm, *norm;
    /* The rows of each head in turn, which read that head's input alone: [heads * rank, plain_dim]
     * and [heads * value_dim, rank]. */
    const rq_matrix *query_up, *value_down;
} rq_latent;

typedef struct rq_attention {
    size_t layer;        /* whose cache it uses */
    size_t rope, window; /* these three as in its rq_layer_kind */
    rq_heads kv;
    rq_norm norm, post_norm;
    /* Without `value`, the values start as the keys do. Without `key` too, it writes nothing to
     * the cache, which an earlier layer has filled. */
    rq_linear query, key, value, output;
    const float *query_norm, *key_norm; /* before rope; may be NULL */
    const float *sinks;                 /* by head; may be NULL */
    rq_latent latent;

    /* In a pass through part of a model, a lender's cache does not last. So a layer with keys also
     * puts what it caches into what the tokens carry, and one without fills the cache from there.
     */
    bool carries;
    size_t carried_at;
} rq_attention;

typedef struct rq_feed_forward {
    rq_norm norm, post_norm;
    rq_linear gate, up, down; /* the first is empty where the block is not gated */
} rq_feed_forward;

typedef struct rq_delta {
    size_t layer; /* among those of its kind: whose state it uses */
    rq_norm norm;
    rq_linear qkv, z, a, b, output;
    const float *taps;                 /* [tap, channel]; the last is the current token's */
    const float *log_rate, *step_bias; /* A_log and dt_bias, by value head */
    const float *head_norm;
} rq_delta;

typedef struct rq_mixture {
    rq_norm norm;
    rq_linear router;
    const float *choice_bias, *expert_scales; /* by expert; either may be NULL */
    const rq_stack *gate, *up, *down;
    const float *gate_bias, *up_bias, *down_bias; /* [experts, rows], or all NULL */
    rq_feed_forward shared;                       /* empty where shared_width is 0 */
    rq_linear shared_share; /* empty, or one row, whose sigmoid weighs the shared expert */

    /* These and `shared`'s two norms are empty unless the mixture is beside_dense. Then the router
     * and `shared` read their own norms of the stream, and it gains
     * post_norm(routed_norm(the routed experts' sum) + shared.post_norm(its result)). */
    rq_norm router_norm, routed_norm, post_norm;
} rq_mixture;

/* What ends a layer that has an input of its own, or a scale. With the first, the stream gains
 * post_norm(output(activation(gate stream) * that input)). Then it is scaled. */
typedef struct rq_layer_end {
    size_t layer;
    rq_linear gate, output; /* empty without an input */
    rq_norm post_norm;
    const float *scale; /* one number */
} rq_layer_end;

typedef struct rq_route {
    uint32_t expert;
    float weight;
} rq_route;

enum { RQ_MAX_READERS = 4 };

/* Inputs that are about to be projected, in host memory. */
typedef struct rq_projection {
    const void *readers[RQ_MAX_READERS]; /* each rq_matrix or rq_stack that takes them, then NULL */
    const float *inputs;                 /* [count, stride], before any rounding */
    size_t count, stride;
    bool adds_to_stream; /* as it is, with no norm after it */

    /* An expert takes its tokens in their order. Its results are weighed by `shares`, which has one
     * for each row, and is NULL outside an expert. */
    size_t expert;
    const float *shares;
} rq_projection;

/* Consecutive tokens of one sequence. They start a text at position 0, or go on where the cache
 * ends, or in a model without delta nets from any place before that. */
typedef struct rq_segment {
    rq_cache *cache;
    size_t count, position;
    int32_t *next; /* NULL, or receives rq_sample of the last token's logits */
    rq_sampling sampling;
    float draw;
} rq_segment;

/* Segments of different sequences, end to end. All of it is in host memory. */
typedef struct rq_batch {
    const int32_t *tokens;
    size_t count;
    float *logits; /* NULL, or receives [count, the head's rows] */
    const rq_segment *segments;
    size_t segment_count;
    bool all_prompts; /* no token is of a reply */

    /* For a pass through only a part of the model. */
    float *stream;    /* [count, rq_stream_width]: before the pass, and after it */
    rq_route *routes; /* NULL, or receives a mixture's [count, routes] before any expert runs */
    /* NULL, or sees each projection's inputs, in the order of the pass: a block's normed stream,
     * then its last projection's. A mixture shows its router's, then those two for each routed
     * expert that has a token, and for the shared one. Latent attention shows its normed latents
     * after the stream: the queries', then the one that `value_down` reads. The head shows its own
     * where the batch has `logits`. False ends the pass, which then succeeds and leaves `stream` as
     * it was. */
    bool (*watch)(void *context, const rq_projection *projection);
    void *watch_context;
    /* Both NULL, or the reference raises them to the largest magnitudes that go to the cache. */
    float *key_peak, *value_peak;
} rq_batch;

typedef void rq_pass(rq_device *device, const void *model);

/* The encoding in which a back end keeps a matrix that it is given in `encoding`: that one where
 * it has a kernel, and else the floats that it decodes it to. */
typedef rq_encoding rq_storage(rq_encoding encoding);

/* A back end's own kernels, on floats in host memory. `inputs` is [count, cols], `outputs` is
 * [count, rows], and `count` is at most max_batch. A speech model takes `multiply` for the products
 * that lie outside its blocks. */
typedef struct rq_kernel_checks {
    bool (*dequantize)(rq_device *device, const rq_matrix *matrix, size_t first_row, size_t rows,
                       float *values, rq_error *error);
    bool (*multiply)(rq_device *device, const rq_matrix *matrix, const float *inputs, size_t count,
                     float *outputs, rq_error *error);
} rq_kernel_checks;

/* For placing a model that may not fit. */
typedef struct rq_device_memory {
    bool (*free_memory)(uint64_t *bytes, rq_error *error);
    /* Comes before loading anything that a placement leaves on the host: stacks with no resident
     * expert, and a matrix that only `embed` takes. */
    bool (*follow)(rq_device *device, const rq_placement *placement, rq_error *error);
    const rq_matrix *(*load_host_table)(rq_device *device, const rq_tensor *tensor,
                                        rq_error *error);
} rq_device_memory;

typedef struct rq_backend {
    const char *name;
    size_t max_batch;
    rq_storage *storage;

    /* With a NULL architecture, the device serves only checks and algebra. The
     * architecture and the observer outlive it. */
    rq_device *(*open)(const rq_architecture *architecture, size_t context,
                       const rq_observer *observer, rq_error *error);
    void (*close)(rq_device *device);

    /* A cache has room for the device's context, and is closed before the device. */
    rq_cache *(*open_cache)(rq_device *device, rq_error *error);
    void (*close_cache)(rq_device *device, rq_cache *cache);

    /* Any number of threads may load at once. Both check the tensor's hashes. A matrix has rank 2,
     * at least one value, and any real encoding. */
    const rq_matrix *(*load_matrix)(rq_device *device, const rq_tensor *tensor, rq_error *error);
    const float *(*load_vector)(rq_device *device, const rq_tensor *tensor, rq_error *error);
    /* Frees all that was loaded. */
    void (*unload)(rq_device *device);

    /* NULL, or whether a batch with `all_prompts` has arithmetic of its own. Prompts and replies
     * then get batches of their own, so that no token's result depends on its neighbours. */
    bool (*keeps_prompts_apart)(const rq_device *device);
    /* Runs a batch through `pass`, which calls the operations below, the same way for every batch
     * of one model that has no `stream`. So a back end may call it on all threads at once, or
     * record it and replay. */
    bool (*run)(rq_device *device, const rq_batch *batch, rq_pass *pass, const void *model,
                rq_error *error);

    /* Starts the residual stream. */
    void (*embed)(rq_device *device, const rq_embedding *embedding);
    /* Norm, the three projections, head norms and rope. Keys and values go to the cache. */
    void (*project)(rq_device *device, const rq_attention *attention);
    /* Causal attention, whose output projection is added to the stream. */
    void (*attend)(rq_device *device, const rq_attention *attention);
    /* Adds down(activation(gate x) * up x) to the stream, where x is its norm. */
    void (*feed_forward)(rq_device *device, const rq_feed_forward *weights);
    void (*end_layer)(rq_device *device, const rq_layer_end *weights);
    /* Produces the results that the batch asks for, if any. */
    void (*predict)(rq_device *device, const rq_norm *norm, const rq_matrix *head);

    /* Like load_matrix, for rank 3. The device keeps `resident` of the experts in its own memory,
     * and reaches the others when they are needed, so the tensor must outlive the stack. */
    const rq_stack *(*load_stack)(rq_device *device, const rq_tensor *tensor, size_t resident,
                                  rq_error *error);
    /* Each adds its block's result to the stream. */
    void (*delta)(rq_device *device, const rq_delta *weights);
    void (*mixture)(rq_device *device, const rq_mixture *weights);

    rq_kernel_checks checks;

    /* The rest are NULL where the device has no memory of its own. */
    rq_device_memory memory;
    /* Its buffers count among what is loaded, so releasing them unloads the device. */
    rq_algebra (*algebra)(rq_device *device);
} rq_backend;

extern const rq_backend rq_reference_backend, rq_cpu_backend;

/* The CPU back end for whole windows of a text: it holds every matrix as bf16, and rounds their
 * inputs to bf16. NULL where the processor has no units for that.
 *
 * Its noise floor, as the KL of SmolLM2-135M from itself in f32 on 512 tokens of WikiText, is 9e-5
 * nats where the weights are bf16 already, and 1.5e-4 to 1.8e-4 where they are integers, whose
 * values are rounded too. The noise of two models adds to the KL between them: an int8 copy's
 * 0.00189 reads 0.00212, and an int4 copy's 0.2445 reads 0.2446. */
const rq_backend *rq_bf16_backend(void);

/* The device's own, or the host's if there is no device or it has none. */
static inline rq_algebra rq_algebra_of(const rq_backend *backend, rq_device *device) {
    return device && backend->algebra ? backend->algebra(device) : rq_openblas;
}

/* Fails unless it is "reference", "cpu", "cuda" or "auto". */
bool rq_backend_check_name(const char *name, rq_error *error);
/* For "auto", a note says which it is and why. */
const rq_backend *rq_backend_choose(const char *name, const rq_observer *observer, rq_error *error);
