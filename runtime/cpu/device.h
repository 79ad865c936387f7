/* The CPU back end's state. A batch runs in one parallel region: every thread makes every call of
 * the forward pass, and the loops inside them share out the work. */
#pragma once

#include "runtime/backend.h"
#include "runtime/cpu/kernels.h"

enum { RQ_CPU_BATCH = 192, RQ_QUERY_TILE = 24 };

struct rq_matrix {
    rq_panels panels;
};

/* Weights lie side by side in large slabs, which the system can back with huge pages. */
typedef struct rq_store {
    rq_arena arena;
    uint8_t *next;
    size_t left;
    bool warned;
} rq_store;

struct rq_device {
    rq_arena arena;
    rq_store store;
    const rq_observer *observer;
    const rq_cpu_kernels *kernels;
    const rq_architecture *architecture;
    size_t context, threads;
    const rq_batch *batch;

    /* A row for each token. */
    float *stream, *turns, *queries, *keys, *values;
    rq_inputs normed, mixed, gated;

    /* For each layer and shared head, in f16. Keys have a row for each position, and values a
     * column, so both halves of attention are products of panels. */
    rq_panels key_cache, value_cache;
    float *scores; /* for each thread, a tile of queries by the context */
    float *logits;
};

const rq_matrix *rq_cpu_load_matrix(rq_device *device, const rq_tensor *tensor, rq_error *error);
const float *rq_cpu_load_vector(rq_device *device, const rq_tensor *tensor, rq_error *error);

/* Norms the stream's rows into `normed`. */
void rq_cpu_norm(rq_device *device, const float *weights);
/* Rounds `count` inputs whose values are complete. */
void rq_cpu_round(const rq_device *device, const rq_inputs *inputs, size_t count);

/* A linear layer, and where its outputs go: [count, rows]. */
typedef struct rq_cpu_target {
    rq_linear linear;
    float *outputs;
    bool add;
} rq_cpu_target;

void rq_cpu_apply(const rq_device *device, const rq_cpu_target *targets, size_t target_count,
                  rq_inputs inputs, size_t count);

void rq_cpu_project(rq_device *device, const rq_attention *attention);
void rq_cpu_attend(rq_device *device, const rq_attention *attention);
void rq_cpu_feed_forward(rq_device *device, const rq_feed_forward *weights);
