#include "runtime/reference/device.h"
#include "runtime/rope.h"

static float *cached(const rq_device *device, float *cache, size_t layer, size_t position) {
    const rq_architecture *a = device->architecture;
    return cache + (layer * device->context + position) * a->kv_heads * a->head_dim;
}

struct heads {
    const rq_device *device;
    float *values;
    size_t count, stride; /* in each token */
    const float *norm;
};

static void norm_and_turn(void *context, size_t token) {
    const struct heads *heads = context;
    const rq_architecture *a = heads->device->architecture;
    float turns[RQ_MAX_HEAD_DIM];
    rq_rope_turns(a, heads->device->batch->position + token, turns);
    for (size_t h = 0; h < heads->count; h++) {
        float *head = heads->values + (token * heads->count + h) * heads->stride;
        if (heads->norm)
            rq_norm(head, head, heads->norm, a->head_dim, a->norm_epsilon);
        rq_rope_apply(head, turns, a->rotary_dim);
    }
}

void rq_reference_project(rq_device *device, const rq_attention *attention) {
    const rq_architecture *a = device->architecture;
    const size_t count = device->batch->count, position = device->batch->position;
    float *keys = cached(device, device->keys, attention->layer, position);
    float *values = cached(device, device->values, attention->layer, position);
    rq_reference_norm(device, attention->norm);
    rq_reference_apply(device, &attention->query, device->normed, count, device->queries, false);
    rq_reference_apply(device, &attention->key, device->normed, count, keys, false);
    rq_reference_apply(device, &attention->value, device->normed, count, values, false);
    rq_parallel_each(count, norm_and_turn,
                     &(struct heads){device, device->queries, a->heads, rq_query_stride(a),
                                     attention->query_norm});
    rq_parallel_each(count, norm_and_turn,
                     &(struct heads){device, keys, a->kv_heads, a->head_dim, attention->key_norm});
}

/* Over the scores that a token sees; the rest become zero. */
static void softmax(void *context, size_t token) {
    const rq_device *device = context;
    const size_t visible = device->batch->position + token + 1;
    const size_t count = device->batch->position + device->batch->count;
    float *scores = device->scores + token * count;
    float largest = -INFINITY;
    double total = 0;
    for (size_t i = 0; i < visible; i++)
        largest = scores[i] > largest ? scores[i] : largest;
    for (size_t i = 0; i < visible; i++)
        total += scores[i] = expf(scores[i] - largest);
    for (size_t i = 0; i < count; i++)
        scores[i] = i < visible ? scores[i] / (float)total : 0;
}

void rq_reference_attend(rq_device *device, const rq_attention *attention) {
    const rq_architecture *a = device->architecture;
    const size_t count = device->batch->count, end = device->batch->position + count;
    const size_t size = a->head_dim, stride = rq_query_stride(a);
    const size_t cache_width = a->kv_heads * size;
    const rq_dense keys =
        rq_dense_of(cached(device, device->keys, attention->layer, 0), end, cache_width);
    const rq_dense values =
        rq_dense_of(cached(device, device->values, attention->layer, 0), end, cache_width);
    const rq_dense queries = rq_dense_of(device->queries, count, a->heads * stride);
    const rq_dense scores = rq_dense_of(device->scores, count, end);
    const rq_dense mixed = rq_dense_of(device->mixed, count, a->heads * size);
    for (size_t h = 0; h < a->heads; h++) {
        const size_t shared = h / (a->heads / a->kv_heads) * size;
        rq_gemm(scores, 1 / sqrtf((float)size), rq_dense_part(queries, 0, h * stride, count, size),
                rq_transposed(rq_dense_part(keys, 0, shared, end, size)), false);
        rq_parallel_each(count, softmax, device);
        rq_gemm(rq_dense_part(mixed, 0, h * size, count, size), 1, scores,
                rq_dense_part(values, 0, shared, end, size), false);
    }
    for (size_t h = 0; a->gated_attention && h < count * a->heads; h++)
        for (size_t i = 0; i < size; i++)
            device->mixed[h * size + i] *= rq_sigmoid(device->queries[h * stride + size + i]);
    rq_reference_apply(device, &attention->output, device->mixed, count, device->stream, true);
}
