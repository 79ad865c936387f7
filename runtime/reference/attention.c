#include "model/rope.h"
#include "runtime/reference/device.h"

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

/* Over the first `visible` scores; the rest become zero. */
static void softmax(float *scores, size_t visible, size_t count) {
    float largest = -INFINITY;
    double total = 0;
    for (size_t i = 0; i < visible; i++)
        largest = scores[i] > largest ? scores[i] : largest;
    for (size_t i = 0; i < visible; i++)
        total += scores[i] = expf(scores[i] - largest);
    for (size_t i = 0; i < count; i++)
        scores[i] = i < visible ? scores[i] / (float)total : 0;
}

struct attending {
    const rq_device *device;
    size_t layer, tiles; /* the second: of each head's queries */
};

static void attend_tile(void *context, size_t index) {
    const struct attending *work = context;
    const rq_device *device = work->device;
    const rq_architecture *a = device->architecture;
    const size_t size = a->head_dim, stride = rq_query_stride(a), tokens = device->batch->count;
    const size_t head = index / work->tiles, shared = head / (a->heads / a->kv_heads) * size;
    const size_t first = index % work->tiles * RQ_REFERENCE_TILE;
    const size_t count = rq_min(RQ_REFERENCE_TILE, tokens - first);
    const size_t end = device->batch->position + first + count;

    const rq_dense queries = rq_dense_of(device->queries, tokens, a->heads * stride);
    const rq_dense keys =
        rq_dense_of(cached(device, device->keys, work->layer, 0), end, a->kv_heads * size);
    const rq_dense values =
        rq_dense_of(cached(device, device->values, work->layer, 0), end, a->kv_heads * size);
    const rq_dense mixed = rq_dense_of(device->mixed, tokens, a->heads * size);
    const size_t room = rq_min(device->context, RQ_REFERENCE_TILE) * device->context;
    const rq_dense scores = rq_dense_of(device->scores + rq_thread_index() * room, count, end);

    rq_gemm(scores, 1 / sqrtf((float)size),
            rq_dense_part(queries, first, head * stride, count, size),
            rq_transposed(rq_dense_part(keys, 0, shared, end, size)), false);
    for (size_t t = 0; t < count; t++)
        softmax(scores.values + t * end, end - count + t + 1, end);
    rq_gemm(rq_dense_part(mixed, first, head * size, count, size), 1, scores,
            rq_dense_part(values, 0, shared, end, size), false);
}

void rq_reference_attend(rq_device *device, const rq_attention *attention) {
    const rq_architecture *a = device->architecture;
    const size_t count = device->batch->count, size = a->head_dim, stride = rq_query_stride(a);
    struct attending work = {device, attention->layer, rq_ceil_div(count, RQ_REFERENCE_TILE)};
    rq_parallel_each(a->heads * work.tiles, attend_tile, &work);
    for (size_t h = 0; a->gated_attention && h < count * a->heads; h++)
        for (size_t i = 0; i < size; i++)
            device->mixed[h * size + i] *= rq_sigmoid(device->queries[h * stride + size + i]);
    rq_reference_apply(device, &attention->output, device->mixed, count, device->stream, true);
}
