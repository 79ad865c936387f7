/* Small steps of the forward pass, for the back ends that run on the host. */
#pragma once

#include <math.h>

#include "runtime/backend.h"

static inline float rq_sigmoid(float x) {
    return 1 / (1 + expf(-x));
}

static inline void rq_add_scaled(float *to, const float *from, float scale, size_t size) {
    for (size_t i = 0; i < size; i++)
        to[i] += scale * from[i];
}

static inline float rq_sum_of_squares(const float *x, size_t size) {
    double squares = 0;
#pragma omp simd reduction(+ : squares)
    for (size_t i = 0; i < size; i++)
        squares += (double)x[i] * x[i];
    return (float)squares;
}

/* RMS normalization. `to` may be `from`. */
static inline void rq_rms_norm(float *to, const float *from, const float *weights, size_t size,
                               float epsilon) {
    const float scale = 1 / sqrtf(rq_sum_of_squares(from, size) / (float)size + epsilon);
    for (size_t i = 0; i < size; i++)
        to[i] = from[i] * scale * weights[i];
}

/* One row of the stream through a norm of the architecture's type. `to` may be `from`. */
void rq_norm_row(const rq_architecture *a, float *to, const float *from, const rq_norm *norm);

static inline float rq_activate(rq_activation activation, float x) {
    if (activation == RQ_GELU_TANH)
        return x / 2 * (1 + tanhf(RQ_GELU_SLOPE * (x + RQ_GELU_CUBIC * x * x * x)));
    return x * rq_sigmoid(x);
}

static inline float rq_capped(float x, float cap) {
    return cap != 0 ? cap * tanhf(x / cap) : x;
}

/* Turns a clamped gate's two inputs into those that give its result in a plain SiLU gate. */
static inline void rq_clamp_gate(const rq_architecture *a, float *gates, float *ups, size_t count) {
    const float limit = a->swiglu_limit, alpha = a->swiglu_alpha;
    for (size_t i = 0; limit != 0 && i < count; i++) {
        const float up = ups[i] > limit ? limit : ups[i] < -limit ? -limit : ups[i];
        gates[i] = alpha * (gates[i] > limit ? limit : gates[i]);
        ups[i] = (up + 1) / alpha;
    }
}

/* Between a batch's stream and a device's two buffers. Each does nothing if the batch has none. */
void rq_take_stream(const rq_architecture *a, const rq_batch *batch, float *stream, float *carried);
void rq_give_stream(const rq_architecture *a, const rq_batch *batch, const float *stream,
                    const float *carried);

/* Turns a token's row of the embedding's layer_table into its layers' inputs. `projected` is
 * spent. */
void rq_mix_layer_inputs(const rq_architecture *a, const rq_embedding *embedding, float *inputs,
                         float *projected);
/* Gives the inputs of a layer end's output, from one token's results of its gate. */
void rq_gate_layer_input(const rq_architecture *a, const rq_layer_end *end, float *to,
                         const float *gates, const float *carried);

/* The first position that a query at `position` sees. */
static inline size_t rq_first_visible(size_t window, size_t position) {
    return window && position >= window ? position + 1 - window : 0;
}

/* Where a batch's token stands in its sequence. */
typedef struct rq_token_site {
    rq_cache *cache;
    size_t position;
} rq_token_site;

void rq_find_sites(const rq_batch *batch, rq_token_site *sites);

/* The projections that read each kind of block's normed stream. */
static inline rq_projection rq_attention_readers(const rq_attention *w) {
    if (w->latent.query_down.weight)
        return (rq_projection){.readers = {w->latent.query_down.weight, w->key.weight}};
    return (rq_projection){.readers = {w->query.weight, w->key.weight, w->value.weight}};
}

static inline rq_projection rq_delta_readers(const rq_delta *w) {
    return (rq_projection){.readers = {w->qkv.weight, w->z.weight, w->a.weight, w->b.weight}};
}

static inline rq_projection rq_first_readers(const rq_feed_forward *w) {
    return w->gate.weight ? (rq_projection){.readers = {w->gate.weight, w->up.weight}}
                          : (rq_projection){.readers = {w->up.weight}};
}

static inline rq_projection rq_router_readers(const rq_mixture *w) {
    return (rq_projection){.readers = {w->router.weight, w->shared_share.weight}};
}

/* Shows a projection to the batch's watcher, if it has one, and says whether the pass goes on. */
bool rq_show(const rq_batch *batch, bool *ended, const rq_projection *projection);

/* Gives one of a token's heads after the convolution its length: heads are numbered through the
 * queries and then the keys. */
void rq_delta_unit(const rq_delta_sizes *sizes, float *channels, size_t head);

/* What is left of a value head's state after a token, from that head's output of `a`. */
float rq_delta_decay(const rq_delta *weights, size_t head, float a);
