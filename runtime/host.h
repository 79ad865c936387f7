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
static inline void rq_norm(float *to, const float *from, const float *weights, size_t size,
                           float epsilon) {
    const float scale = 1 / sqrtf(rq_sum_of_squares(from, size) / (float)size + epsilon);
    for (size_t i = 0; i < size; i++)
        to[i] = from[i] * scale * weights[i];
}

/* The same for `count` rows of the stream, on all threads. */
void rq_norm_rows(const rq_architecture *a, float *to, const float *from, const float *weights,
                  size_t count);

/* ups *= silu(gates), both [count, width], on all threads. */
void rq_gate_rows(float *ups, const float *gates, size_t count, size_t width);

/* Chooses a token's experts from the router's logits, likeliest first and then by number. A NaN
 * logit gives NaN weights, and experts that exist. */
void rq_route_token(const rq_mixture_sizes *sizes, const float *logits, rq_route *routes);

/* Sorts a batch's routes by expert. Expert e's are order[starts[e]] to order[starts[e + 1] - 1]. */
void rq_group_routes(const rq_route *routes, size_t count, size_t experts, uint32_t *starts,
                     uint32_t *order);

/* Gives one of a token's heads after the convolution its length: heads are numbered through the
 * queries and then the keys. */
void rq_delta_unit(const rq_delta_sizes *sizes, float *channels, size_t head);

/* What is left of a value head's state after a token, from that head's output of `a`. */
float rq_delta_decay(const rq_delta *weights, size_t head, float a);
