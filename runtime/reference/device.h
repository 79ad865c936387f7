/* The back end that defines the others: f32 throughout, on dequantized weights. */
#pragma once

#include "base/dense.h"
#include "base/parallel.h"
#include "runtime/host.h"
#include "runtime/rounding.h"

enum { RQ_REFERENCE_BATCH = 512, RQ_REFERENCE_TILE = 128 };

struct rq_matrix {
    size_t rows, cols;
    float *values;
    const rq_rounding *rounding; /* the tensor's */
    size_t expert;
};

/* An expert is decoded each time it is used, so that a stack takes no memory. */
struct rq_stack {
    const rq_tensor *tensor;
};

struct rq_cache {
    rq_arena arena;
    float *keys[RQ_MAX_LAYERS], *values[RQ_MAX_LAYERS]; /* [position, head, element] */
    float *history; /* [layer, tap, channel]: the convolution's latest inputs */
    float *states;  /* [layer, value head, key element, value element] */
};

struct rq_device {
    rq_arena arena, loaded;
    const rq_architecture *architecture;
    size_t context, threads;
    const rq_batch *batch;
    rq_error *error;
    bool failed, ended; /* the second: by the batch's watcher */

    /* A row for each token. */
    rq_token_site *sites;
    float *stream, *carried, *normed, *queries, *keys, *values, *mixed, *gates, *ups;
    float *router_logits, *shares, *gathered, *results, *routed;
    float *latents, *plain_heads; /* latent attention's first projections, and its heads outside the
                                     latent's space */
    float *channels, *rates, *strengths;

    float *scores; /* for each thread, a tile of queries by the context */
    float *logits, *expert, *rounded;
    rq_route *routes;
    uint32_t *order;
};

/* outputs = inputs · weightᵀ + bias, or with `add`, outputs += that. */
void rq_reference_apply(const rq_device *device, const rq_linear *linear, const float *inputs,
                        size_t count, float *outputs, bool add);
/* Norms the stream's rows into `normed`, and shows them as the inputs of these readers. */
bool rq_reference_begin_block(rq_device *device, const rq_norm *norm, rq_projection readers);
/* Shows a block's last inputs, and adds their projection to the stream, through a norm if that has
 * weights. */
void rq_reference_end_block(rq_device *device, const rq_linear *last, const float *inputs,
                            const rq_norm *post_norm);

void rq_reference_project(rq_device *device, const rq_attention *attention);
void rq_reference_attend(rq_device *device, const rq_attention *attention);
/* Fills `queries` and `keys` from `normed`, and says whether the pass goes on. */
bool rq_reference_enter_latent(rq_device *device, const rq_attention *attention);
/* The output projection's inputs, from `mixed`. */
const float *rq_reference_leave_latent(rq_device *device, const rq_attention *attention);
void rq_reference_end_layer(rq_device *device, const rq_layer_end *weights);
void rq_reference_delta(rq_device *device, const rq_delta *weights);
void rq_reference_feed_forward(rq_device *device, const rq_feed_forward *weights);
void rq_reference_mixture(rq_device *device, const rq_mixture *weights);
