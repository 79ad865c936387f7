/* A back end is a table of coarse operations. model.c calls them in the order of the forward pass,
 * and each back end fuses what it likes inside one. */
#pragma once

#include "base/observer.h"
#include "formats/tensor.h"
#include "runtime/architecture.h"
#include "runtime/sampler.h"

/* Each back end has its own definition of these. A device holds the weights, the cache, and the
 * activations that one operation leaves for the next. */
typedef struct rq_device rq_device;
typedef struct rq_matrix rq_matrix;

/* Here and below, floats lie in the device's memory. */
typedef struct rq_linear {
    const rq_matrix *weight;
    const float *bias; /* or NULL */
} rq_linear;

typedef struct rq_attention {
    size_t layer; /* whose cache it uses */
    const float *norm;
    rq_linear query, key, value, output;
    const float *query_norm, *key_norm; /* over each head, before rope; both NULL or neither */
} rq_attention;

typedef struct rq_feed_forward {
    const float *norm;
    rq_linear gate, up, down;
} rq_feed_forward;

/* Consecutive tokens, in host memory like their results. The cache holds every earlier position,
 * and whatever it holds from `position` on is stale. */
typedef struct rq_batch {
    const int32_t *tokens;
    size_t count, position;
    float *logits; /* NULL, or receives [count, vocabulary] */
    int32_t *next; /* NULL, or receives rq_sample of the last token's logits */
    rq_sampling sampling;
    float draw;
} rq_batch;

typedef void rq_pass(rq_device *device, const void *model);

typedef struct rq_backend {
    const char *name;
    size_t max_batch;

    /* With a NULL architecture, the device serves only `dequantize` and `multiply`. The
     * architecture and the observer outlive it. */
    rq_device *(*open)(const rq_architecture *architecture, size_t context,
                       const rq_observer *observer, rq_error *error);
    void (*close)(rq_device *device);

    /* May be NULL. Fails, with the bytes needed and free, if this many cannot be loaded. */
    bool (*has_room)(rq_device *device, uint64_t bytes, rq_error *error);
    /* Any number of threads may load at once. Both check the tensor's hashes. A matrix has rank 2,
     * at least one value, and any real encoding. */
    const rq_matrix *(*load_matrix)(rq_device *device, const rq_tensor *tensor, rq_error *error);
    const float *(*load_vector)(rq_device *device, const rq_tensor *tensor, rq_error *error);
    /* Frees all that was loaded. */
    void (*unload)(rq_device *device);

    /* Runs a batch through `pass`, which calls the operations below, the same way for every batch
     * of one model. So a back end may call it on all threads at once, or record it and replay. */
    bool (*run)(rq_device *device, const rq_batch *batch, rq_pass *pass, const void *model,
                rq_error *error);

    /* Starts the residual stream. */
    void (*embed)(rq_device *device, const rq_matrix *table);
    /* Norm, the three projections, head norms and rope. Keys and values go to the cache. */
    void (*project)(rq_device *device, const rq_attention *attention);
    /* Causal attention, whose output projection is added to the stream. */
    void (*attend)(rq_device *device, const rq_attention *attention);
    /* Adds down(silu(gate x) * up x) to the stream, where x is its norm. */
    void (*feed_forward)(rq_device *device, const rq_feed_forward *weights);
    /* Produces the results that the batch asks for, if any. */
    void (*predict)(rq_device *device, const float *norm, const rq_matrix *head);

    /* For checks: the kernels of the operations above, on floats in host memory. `inputs` is
     * [count, cols], `outputs` is [count, rows], and `count` is at most max_batch. */
    bool (*dequantize)(rq_device *device, const rq_matrix *matrix, size_t first_row, size_t rows,
                       float *values, rq_error *error);
    bool (*multiply)(rq_device *device, const rq_matrix *matrix, const float *inputs, size_t count,
                     float *outputs, rq_error *error);
} rq_backend;

extern const rq_backend rq_reference_backend, rq_cpu_backend;

/* "reference", "cpu", "cuda" or "auto". Where "auto" passes over the GPU, `*why` says why. */
const rq_backend *rq_backend_choose(const char *name, rq_error *why, rq_error *error);
