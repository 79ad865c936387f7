/* The CUDA back end's device, and the functions of its table. */
#pragma once

#include "runtime/cuda/gemm.h"
#include "runtime/cuda/upload.h"

namespace rq {

/* What one operation leaves for the next. One token uses the first row of each, as floats. */
struct activations {
    float *stream, *queries, *keys, *values;
    float *inner;      /* one token's attention output, or its gated product */
    bf16 *narrow, *up; /* a batch's input to the next product, and its up projection */
    bf16 *gate;
    f16 *turned;
    float *logits;
    int logit_rows;
};

/* What crosses the bus for each batch. */
struct exchange {
    batch_state batch;
    int32_t next;
};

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
    rq::f16 *cache; /* [layers, keys and values, kv_heads, context, width] */
    const float *turns;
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
const rq_backend *find_backend(rq_error *error);

rq_device *open_device(const rq_architecture *architecture, size_t context,
                       const rq_observer *observer, rq_error *error);
void close_device(rq_device *device);
void unload(rq_device *device);
bool run(rq_device *device, const rq_batch *batch, rq_pass *pass, const void *model,
         rq_error *error);

void embed(rq_device *device, const rq_matrix *table);
void project(rq_device *device, const rq_attention *attention);
void attend(rq_device *device, const rq_attention *attention);
void feed_forward(rq_device *device, const rq_feed_forward *weights);
void predict(rq_device *device, const float *norm, const rq_matrix *head);

bool dequantize_for_host(rq_device *device, const rq_matrix *weights, size_t first_row, size_t rows,
                         float *values, rq_error *error);
bool multiply_for_host(rq_device *device, const rq_matrix *weights, const float *inputs,
                       size_t count, float *outputs, rq_error *error);

} // namespace rq
