/* The CUDA back end's device, and the functions of its table. */
#pragma once

#include "runtime/cuda/gemm.h"
#include "runtime/cuda/upload.h"
#include "runtime/cuda/watch.h"

namespace rq {

/* What one operation leaves for the next. One token uses the first row of each, as floats. */
struct activations {
    float *stream, *keys, *values;
    float *carried;    /* see rq_architecture */
    float *queries;    /* or a delta net's channels, or a projection for layers' inputs */
    float *normed;     /* one token's stream after a LayerNorm, which no product takes on */
    float *unnormed;   /* a block's result before its post norm */
    float *inner;      /* one token's input to a projection that is added to the stream */
    bf16 *narrow, *up; /* a batch's input to the next product, and its up projection */
    bf16 *gate;
    f16 *turned;
    float *logits;

    float *looked_up;                   /* rows of the embedding's layer_table */
    float *query_latents, *plain_heads; /* latent attention's queries, after each projection */

    /* For each row of logits. */
    choice *choices;
    uint32_t *seen; /* rq_sampling's */
    int32_t *next;
    slice_meeting *meetings;

    /* A delta net's: see delta_job. */
    float *gates, *rates, *strengths, *convolved, *recalled;
    float2 *factors;

    /* A mixture's: see routing. */
    float *router_logits, *shares;
    rq_route *routes;
    int *loads, *members;
    void *results, *shared_results; /* a row for each route, and for each token */
};

/* What crosses the bus for each batch. The last two have one for each segment that samples. */
struct exchange {
    batch_state batch;
    choice choices[batch_state::max_tokens];
    int32_t next[batch_state::max_tokens];
};

static_assert(sizeof(batch_state) <= RQ_GPU_BATCH_STATE_BYTES);
static_assert(sizeof(choice) <= RQ_GPU_CHOICE_BYTES);

/* One token's pass, with the addresses of a cache and of the weights in it. */
struct recording {
    cudaGraphExec_t graph;
    rq_pass *pass;
    const void *model;
    size_t generation; /* the device's, when it was made */
};

} // namespace rq

struct rq_cache {
    rq::gpu_arena memory;
    rq::f16 *heads;          /* see rq_gpu_cache */
    float *history, *states; /* of each delta net in turn */
    rq::recording token;
};

struct rq_device {
    rq::gpu gpu;
    rq::gemm gemm;
    rq::weight_store weights;
    rq::gpu_arena memory; /* of all but the weights and the caches */
    const rq_observer *observer;

    const rq_architecture *architecture;
    size_t context;
    rq::activations work;
    rq_gpu_cache cache_places[RQ_MAX_LAYERS];
    /* Of each attention layer, found when a pass first reaches it. NULL for plain attention. */
    rq::head_bounds *bounds;
    const rq_matrix *bounded[RQ_MAX_LAYERS]; /* the keys' weights that each was found for */
    float *turns[RQ_MAX_ROPES];
    uint8_t *landing; /* for the three matrices of a token's experts, where they are on the host */
    size_t landing_bytes;
    rq::split_scratch splits;
    rq::batch_state *state;
    rq::exchange *pinned;
    rq::watch_buffers watched;

    size_t caches, max_caches; /* how many are open, and how many the placement has room for */
    size_t generation;         /* counts the changes that outdate every recording */

    /* The batch that `pass` is queueing, or NULL while it is recorded for a token of `lone`. */
    const rq_batch *batch;
    const rq_cache *lone;
    bool ended;   /* by the batch's watcher */
    bool sampled; /* so that `pinned` holds the next tokens */
};

namespace rq {

/* NULL where this machine cannot run it. */
const rq_backend *find_backend(const rq_library *loader, rq_error *error);

rq_device *open_device(const rq_architecture *architecture, size_t context,
                       const rq_observer *observer, rq_error *error);
void close_device(rq_device *device);
rq_cache *open_cache(rq_device *device, rq_error *error);
void close_cache(rq_device *device, rq_cache *cache);
bool follow(rq_device *device, const rq_placement *placement, rq_error *error);
void unload(rq_device *device);
bool run(rq_device *device, const rq_batch *batch, rq_pass *pass, const void *model,
         rq_error *error);

void embed(rq_device *device, const rq_embedding *embedding);
void project(rq_device *device, const rq_attention *attention);
void attend(rq_device *device, const rq_attention *attention);
void feed_forward(rq_device *device, const rq_feed_forward *weights);
void end_layer(rq_device *device, const rq_layer_end *weights);
void delta(rq_device *device, const rq_delta *weights);
void mixture(rq_device *device, const rq_mixture *weights);
void predict(rq_device *device, const rq_norm *norm, const rq_matrix *head);

/* A segment's sampling, with its `seen` on the way to that of a row of logits. */
choice send_choice(rq_device &device, const rq_segment &segment, int row);

bool dequantize_for_host(rq_device *device, const rq_matrix *weights, size_t first_row, size_t rows,
                         float *values, rq_error *error);
bool multiply_for_host(rq_device *device, const rq_matrix *weights, const float *inputs,
                       size_t count, float *outputs, rq_error *error);

} // namespace rq
