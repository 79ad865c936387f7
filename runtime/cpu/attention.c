/* Attention over a cache of f16 panels. */
#include <omp.h>

#include "base/half.h"
#include "runtime/cpu/device.h"
#include "runtime/rope.h"

static rq_panels cache_of(const rq_device *device, rq_panels cache, size_t layer, size_t kv_head) {
    cache.data +=
        (layer * device->architecture->kv_heads + kv_head) * cache.count * cache.panel_bytes;
    return cache;
}

static void norm_and_turn(const rq_device *device, float *head, const float *norm, size_t token) {
    const rq_architecture *a = device->architecture;
    if (norm)
        rq_norm(head, head, norm, a->head_dim, a->norm_epsilon);
    rq_rope_apply(head, device->turns + token * a->rotary_dim, a->rotary_dim);
}

void rq_cpu_project(rq_device *device, const rq_attention *attention) {
    const rq_architecture *a = device->architecture;
    const rq_batch *batch = device->batch;
    const rq_cpu_target targets[] = {{attention->query, device->queries, false},
                                     {attention->key, device->keys, false},
                                     {attention->value, device->values, false}};
    rq_cpu_norm(device, attention->norm);
    rq_cpu_apply(device, targets, RQ_COUNT(targets), device->normed, batch->count);
#pragma omp for collapse(2)
    for (size_t h = 0; h < a->kv_heads; h++)
        for (size_t t = 0; t < batch->count; t++) {
            const rq_panels keys = cache_of(device, device->key_cache, attention->layer, h);
            const rq_panels values = cache_of(device, device->value_cache, attention->layer, h);
            const size_t at = (t * a->kv_heads + h) * a->head_dim, position = batch->position + t;
            norm_and_turn(device, device->keys + at, attention->key_norm, t);
            for (size_t i = 0; i < a->head_dim; i++) {
                *rq_panels_half(&keys, position, i) = rq_float_to_f16(device->keys[at + i]);
                *rq_panels_half(&values, i, position) = rq_float_to_f16(device->values[at + i]);
            }
        }
}

/* The queries that share a head are numbered token by token, and a tile is a run of them. */
static void attend_tile(const rq_device *device, const rq_attention *attention, size_t kv_head,
                        size_t first, size_t count) {
    const rq_architecture *a = device->architecture;
    const size_t sharing = a->heads / a->kv_heads, width = rq_round_up(a->head_dim, RQ_BLOCK);
    const size_t end = device->batch->position + (first + count - 1) / sharing + 1;
    const rq_panels keys = cache_of(device, device->key_cache, attention->layer, kv_head);
    rq_panels values = cache_of(device, device->value_cache, attention->layer, kv_head);
    values.blocks = rq_ceil_div(end, RQ_BLOCK);
    rq_product *product = device->kernels->products[RQ_PANEL_F16];

    _Alignas(64) float vectors[RQ_QUERY_TILE * RQ_MAX_HEAD_DIM];
    const float scale = 1 / sqrtf((float)a->head_dim);
    for (size_t i = 0; i < count; i++) {
        const size_t token = (first + i) / sharing,
                     head = kv_head * sharing + (first + i) % sharing;
        float *query = device->queries + (token * a->heads + head) * rq_query_stride(a);
        norm_and_turn(device, query, attention->query_norm, token);
        for (size_t k = 0; k < width; k++)
            vectors[i * width + k] = k < a->head_dim ? query[k] * scale : 0;
    }

    /* An odd stride keeps the rows out of one another's cache sets. */
    const size_t stride = values.blocks | 1, span = stride * RQ_BLOCK;
    float *scores =
        device->scores + (size_t)omp_get_thread_num() * RQ_QUERY_TILE * (keys.count | 1) * RQ_BLOCK;
    for (size_t panel = 0; panel < values.blocks; panel++)
        product(&keys, panel, &(rq_inputs){count, keys.blocks, vectors, NULL},
                scores + panel * RQ_PANEL, span);
    float totals[RQ_QUERY_TILE];
    for (size_t i = 0; i < count; i++) {
        for (size_t k = device->batch->position + (first + i) / sharing + 1; k < span; k++)
            scores[i * span + k] = -INFINITY;
        totals[i] = device->kernels->exponentiate(scores + i * span, values.blocks);
    }
    for (size_t panel = 0; panel < values.count; panel++)
        product(&values, panel, &(rq_inputs){count, stride, scores, NULL},
                vectors + panel * RQ_PANEL, width);

    for (size_t i = 0; i < count; i++) {
        const size_t token = (first + i) / sharing,
                     head = kv_head * sharing + (first + i) % sharing;
        float *mixed =
            device->mixed.values + token * device->mixed.stride * RQ_BLOCK + head * a->head_dim;
        for (size_t k = 0; k < a->head_dim; k++)
            mixed[k] = vectors[i * width + k] / totals[i];
        const float *query = device->queries + (token * a->heads + head) * rq_query_stride(a);
        for (size_t k = 0; a->gated_attention && k < a->head_dim; k++)
            mixed[k] *= rq_sigmoid(query[a->head_dim + k]);
    }
}

void rq_cpu_attend(rq_device *device, const rq_attention *attention) {
    const rq_architecture *a = device->architecture;
    const size_t count = device->batch->count, queries = count * (a->heads / a->kv_heads);
    const size_t tile =
        rq_min(rq_ceil_div(queries, rq_ceil_div(device->threads, a->kv_heads)), RQ_QUERY_TILE);
#pragma omp for collapse(2) schedule(dynamic)
    for (size_t h = 0; h < a->kv_heads; h++)
        for (size_t first = 0; first < queries; first += tile)
            attend_tile(device, attention, h, first, rq_min(tile, queries - first));
    rq_cpu_round(device, &device->mixed, count);
    rq_cpu_apply(device, &(rq_cpu_target){attention->output, device->stream, true}, 1,
                 device->mixed, count);
}
