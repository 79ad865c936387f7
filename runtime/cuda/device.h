/* The CUDA back end's device, and the functions of its table. */
#pragma once

#include "runtime/cuda/gemm.h"
#include "runtime/cuda/upload.h"

namespace rq {

/* What one operation leaves for the next. One token uses the first row of each, as floats. */
struct activations {
    float *stream, *keys, *values;
    float *queries;    /* or a delta net's channels */
    float *inner;      /* one token's input to a projection that is added to the stream */
    bf16 *narrow, *up; /* a batch's input to the next product, and its up projection */
    bf16 *gate;
    f16 *turned;
    float *logits;

    /* A delta net's: see delta_job. */
    float *gates, *rates, *strengths, *convolved, *recalled;
    float2 *factors;

    /* A mixture's: see routing. */
    float *router_logits, *shares;
    rq_route *routes;
    int *loads, *members;
    void *results, *shared_results; /* a row for each route, and for each token */
};

/* What crosses the bus for each batch. */
struct exchange {
    batch_state batch;
    int32_t next;
};

static_assert(sizeof(exchange) <= RQ_GPU_EXCHANGE_BYTES);

} // namespace rq

struct rq_device {
    rq::gpu gpu;
    rq::gemm gemm;
    rq::weight_store weights;
    rq::gpu_arena memory; /* of all but the weights */
    const rq_observer *observer;

    const rq_architecture *architecture;
    size_t context;
    rq::activations work;
    rq::f16 *cache;          /* [layers, keys and values, kv_heads, context, width] */
    rq::head_bounds *bounds; /* of each attention layer, found when a pass first reaches it */
    size_t bounded_layers;
    float *history, *states; /* of each delta net in turn */
    float *turns;
    uint8_t *landing; /* for the three matrices of a token's experts, where they are on the host */
    size_t landing_bytes;
    uint32_t *seen; /* rq_sampling's */
    rq::split_scratch splits;
    rq::exchange *pinned, *exchange;

    /* The batch that `pass` is queueing, or NULL while it is recorded for one token. */
    const rq_batch *batch;
    cudaGraphExec_t graph;
    rq_pass *recorded_pass;
    const void *recorded_model;
};

namespace rq {

/* NULL where this machine cannot run it. */
const rq_backend *find_backend(const rq_library *loader, rq_error *error);

rq_device *open_device(const rq_architecture *architecture, size_t context,
                       const rq_observer *observer, rq_error *error);
void close_device(rq_device *device);
bool follow(rq_device *device, const rq_placement *placement, rq_error *error);
void unload(rq_device *device);
bool run(rq_device *device, const rq_batch *batch, rq_pass *pass, const void *model,
         rq_error *error);

void embed(rq_device *device, const rq_matrix *table);
void project(rq_device *device, const rq_attention *attention);
void attend(rq_device *device, const rq_attention *attention);
void feed_forward(rq_device *device, const rq_feed_forward *weights);
void delta(rq_device *device, const rq_delta *weights);
void mixture(rq_device *device, const rq_mixture *weights);
void predict(rq_device *device, const float *norm, const rq_matrix *head);

bool dequantize_for_host(rq_device *device, const rq_matrix *weights, size_t first_row, size_t rows,
                         float *values, rq_error *error);
bool multiply_for_host(rq_device *device, const rq_matrix *weights, const float *inputs,
                       size_t count, float *outputs, rq_error *error);

float *begin_sums(rq_device *device, size_t count, rq_error *error);
void add_products(rq_device *device, float *sums, const float *left, size_t rows,
                  const float *right, size_t cols, size_t count);
bool read_sums(rq_device *device, const float *sums, size_t count, float *values, rq_error *error);

} // namespace rq
