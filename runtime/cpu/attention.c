/* Attention over a cache of f16 panels. */
#include <string.h>

#include "model/rope.h"
#include "runtime/cpu/device.h"

static rq_cache cache_of(const rq_device *device, rq_cache cache, size_t layer, size_t kv_head) {
    const size_t head = layer * device->architecture->kv_heads + kv_head;
    cache.panels.data += head * cache.panels.count * cache.panels.panel_bytes;
    cache.scales += head * cache.positions;
    return cache;
}

static void norm_and_turn(const rq_device *device, float *head, const float *norm, size_t token) {
    const rq_architecture *a = device->architecture;
    if (norm)
        rq_norm(head, head, norm, a->head_dim, a->norm_epsilon);
    rq_rope_apply(head, device->turns + token * a->rotary_dim, a->rotary_dim);
}

static float narrow(const rq_device *device, uint16_t *halves, const float *head) {
    const size_t size = device->architecture->head_dim, blocks = rq_ceil_div(size, RQ_BLOCK);
    float padded[RQ_MAX_HEAD_DIM];
    memset(padded + (blocks - 1) * RQ_BLOCK, 0, RQ_BLOCK * sizeof(float));
    return device->kernels->narrow(halves, memcpy(padded, head, size * sizeof(float)), blocks);
}

/* The batch's tokens are numbered through the shared heads. */
static void remember(void *context, size_t index) {
    const rq_device *device = ((const rq_cpu_block *)context)->device;
    const rq_attention *attention = ((const rq_cpu_block *)context)->weights;
    const rq_architecture *a = device->architecture;
    const size_t kv_head = index / device->batch->count, token = index % device->batch->count;
    const size_t at = (token * a->kv_heads + kv_head) * a->head_dim;
    const size_t position = device->batch->position + token;
    const rq_cache keys = cache_of(device, device->key_cache, attention->layer, kv_head);
    const rq_cache values = cache_of(device, device->value_cache, attention->layer, kv_head);
    uint16_t halves[RQ_MAX_HEAD_DIM];
    norm_and_turn(device, device->keys + at, attention->key_norm, token);
    keys.scales[position] = narrow(device, halves, device->keys + at);
    for (size_t i = 0; i < a->head_dim; i++)
        *rq_panels_half(&keys.panels, position, i) = halves[i];
    values.scales[position] = narrow(device, halves, device->values + at);
    for (size_t i = 0; i < a->head_dim; i++)
        *rq_panels_half(&values.panels, i, position) = halves[i];
}

void rq_cpu_project(rq_device *device, const rq_attention *attention) {
    const rq_cpu_target targets[] = {{attention->query, device->queries, false},
                                     {attention->key, device->keys, false},
                                     {attention->value, device->values, false}};
    rq_cpu_norm(device, attention->norm);
    rq_cpu_apply(device, targets, RQ_COUNT(targets), rq_cpu_batch_of(device, device->normed));
    rq_parallel_each(device->architecture->kv_heads * device->batch->count, remember,
                     &(rq_cpu_block){device, attention});
}

/* The queries that share a head are numbered token by token, and a tile is a run of them. */
static void attend_tile(const rq_device *device, const rq_attention *attention, size_t kv_head,
                        size_t first, size_t count) {
    const rq_architecture *a = device->architecture;
    const size_t sharing = a->heads / a->kv_heads, width = rq_round_up(a->head_dim, RQ_BLOCK);
    const size_t end = device->batch->position + (first + count - 1) / sharing + 1;
    const size_t blocks = rq_ceil_div(end, RQ_BLOCK);
    const rq_cache keys = cache_of(device, device->key_cache, attention->layer, kv_head);
    rq_cache values = cache_of(device, device->value_cache, attention->layer, kv_head);
    values.panels.blocks = blocks;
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
    const size_t stride = blocks | 1, span = stride * RQ_BLOCK;
    float *scores =
        device->scores + rq_thread_index() * RQ_QUERY_TILE * (keys.panels.count | 1) * RQ_BLOCK;
    for (size_t panel = 0; panel < blocks; panel++)
        product(&keys.panels, panel, &(rq_inputs){count, keys.panels.blocks, .values = vectors},
                scores + panel * RQ_PANEL, span);
    float totals[RQ_QUERY_TILE];
    for (size_t i = 0; i < count; i++) {
        float *row = scores + i * span;
        device->kernels->scale(row, keys.scales, blocks);
        for (size_t k = device->batch->position + (first + i) / sharing + 1; k < span; k++)
            row[k] = -INFINITY;
        totals[i] = device->kernels->exponentiate(row, blocks);
        device->kernels->scale(row, values.scales, blocks);
    }
    for (size_t panel = 0; panel < values.panels.count; panel++)
        product(&values.panels, panel, &(rq_inputs){count, stride, .values = scores},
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

struct tiling {
    const rq_device *device;
    const rq_attention *attention;
    size_t queries, size, tiles; /* for each shared head */
};

static void attend_numbered_tile(void *context, size_t index) {
    const struct tiling *t = context;
    const size_t first = index % t->tiles * t->size;
    attend_tile(t->device, t->attention, index / t->tiles, first,
                rq_min(t->size, t->queries - first));
}

void rq_cpu_attend(rq_device *device, const rq_attention *attention) {
    const rq_architecture *a = device->architecture;
    const rq_inputs mixed = rq_cpu_batch_of(device, device->mixed);
    const size_t queries = mixed.count * (a->heads / a->kv_heads);
    const size_t size =
        rq_min(rq_ceil_div(queries, rq_ceil_div(device->threads, a->kv_heads)), RQ_QUERY_TILE);
    struct tiling tiling = {device, attention, queries, size, rq_ceil_div(queries, size)};
    rq_parallel_each(a->kv_heads * tiling.tiles, attend_numbered_tile, &tiling);
    rq_cpu_round(device, mixed);
    rq_cpu_apply(device, &(rq_cpu_target){attention->output, device->stream, true}, 1, mixed);
}
