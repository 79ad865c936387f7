#include <cblas.h>

#include "runtime/reference/device.h"
#include "runtime/rope.h"

static float *cached(const rq_device *device, float *cache, size_t layer, size_t position) {
    const rq_architecture *a = device->architecture;
    return cache + (layer * device->context + position) * a->kv_heads * a->head_dim;
}

static void norm_and_turn(const rq_device *device, float *heads, size_t count, size_t stride,
                          const float *norm) {
    const rq_architecture *a = device->architecture;
#pragma omp parallel for if (device->batch->count > 1)
    for (size_t t = 0; t < device->batch->count; t++) {
        float turns[RQ_MAX_HEAD_DIM];
        rq_rope_turns(a, device->batch->position + t, turns);
        for (size_t h = 0; h < count; h++) {
            float *head = heads + (t * count + h) * stride;
            if (norm)
                rq_norm(head, head, norm, a->head_dim, a->norm_epsilon);
            rq_rope_apply(head, turns, a->rotary_dim);
        }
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
    norm_and_turn(device, device->queries, a->heads, rq_query_stride(a), attention->query_norm);
    norm_and_turn(device, keys, a->kv_heads, a->head_dim, attention->key_norm);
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

void rq_reference_attend(rq_device *device, const rq_attention *attention) {
    const rq_architecture *a = device->architecture;
    const size_t count = device->batch->count, end = device->batch->position + count;
    const size_t size = a->head_dim, stride = rq_query_stride(a);
    const int cache_width = (int)(a->kv_heads * size);
    const float *keys = cached(device, device->keys, attention->layer, 0);
    const float *values = cached(device, device->values, attention->layer, 0);
    for (size_t h = 0; h < a->heads; h++) {
        const size_t shared = h / (a->heads / a->kv_heads) * size;
        cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasTrans, (int)count, (int)end, (int)size,
                    1 / sqrtf((float)size), device->queries + h * stride, (int)(a->heads * stride),
                    keys + shared, cache_width, 0, device->scores, (int)end);
#pragma omp parallel for schedule(static, 1) if (count > 1)
        for (size_t t = 0; t < count; t++)
            softmax(device->scores + t * end, end - count + t + 1, end);
        cblas_sgemm(CblasRowMajor, CblasNoTrans, CblasNoTrans, (int)count, (int)size, (int)end, 1,
                    device->scores, (int)end, values + shared, cache_width, 0,
                    device->mixed + h * size, (int)(a->heads * size));
    }
    for (size_t h = 0; a->gated_attention && h < count * a->heads; h++)
        for (size_t i = 0; i < size; i++)
            device->mixed[h * size + i] *= rq_sigmoid(device->queries[h * stride + size + i]);
    rq_reference_apply(device, &attention->output, device->mixed, count, device->stream, true);
}
