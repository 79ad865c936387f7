/* A CPU device's activations, and each sequence's cache. Pages are touched only when used. */
#include "runtime/cpu/device.h"

/* After a failure it does nothing more, so that the lists below read straight through. */
struct allocator {
    rq_arena *arena;
    rq_error *error;
    bool ok;
};

static void *array(struct allocator *allocator, size_t rows, size_t row_bytes) {
    void *memory =
        allocator->ok ? rq_arena_buffer(allocator->arena, rows, row_bytes, allocator->error) : NULL;
    allocator->ok = memory;
    return memory;
}

static float *floats(struct allocator *allocator, size_t rows, size_t cols) {
    return array(allocator, rows, cols * sizeof(float));
}

static rq_inputs inputs(struct allocator *allocator, size_t count, size_t cols) {
    const size_t blocks = rq_ceil_div(cols, RQ_BLOCK);
    return (rq_inputs){count,
                       blocks,
                       floats(allocator, count, blocks * RQ_BLOCK),
                       array(allocator, count, blocks * sizeof(rq_rounded)),
                       array(allocator, count, blocks * RQ_OUTLIERS_A_BLOCK * sizeof(rq_outlier)),
                       array(allocator, count, rq_pitch_of_pairs(blocks) * sizeof(uint32_t))};
}

bool rq_cpu_allocate_inputs(rq_inputs *result, size_t count, size_t cols, rq_arena *arena,
                            rq_error *error) {
    struct allocator allocator = {arena, error, true};
    *result = inputs(&allocator, count, cols);
    return allocator.ok;
}

static rq_head_cache head_cache(struct allocator *allocator, const rq_device *device, size_t heads,
                                size_t rows, size_t cols) {
    rq_head_cache result = {rq_panels_for(rq_plain_encoding(RQ_F16), rows, cols),
                            .positions = rq_round_up(device->context, RQ_BLOCK)};
    if (device->architecture->int8_cache) {
        result.panels.kind = RQ_PANEL_BYTES;
        result.panels.panel_bytes /= sizeof(uint16_t);
    }
    result.panels.data = array(allocator, heads, result.panels.count * result.panels.panel_bytes);
    result.scales = floats(allocator, heads, result.positions);
    return result;
}

void rq_cpu_close_cache(rq_device *device, rq_cache *cache) {
    (void)device;
    rq_arena_free(&cache->arena);
}

rq_cache *rq_cpu_open_cache(rq_device *device, rq_error *error) {
    const rq_architecture *a = device->architecture;
    const rq_delta_sizes *d = &a->delta;
    rq_arena arena = {0};
    rq_cache *cache = rq_arena_alloc(&arena, 1, sizeof *cache, error);
    if (!cache)
        return NULL;
    cache->arena = arena;
    struct allocator *allocator = &(struct allocator){&cache->arena, error, true};
    cache->keys = array(allocator, a->attention_layers, sizeof(rq_head_cache));
    cache->values = array(allocator, a->attention_layers, sizeof(rq_head_cache));
    for (size_t i = 0; allocator->ok && i < a->attention_layers; i++) {
        const rq_heads kv = rq_cached_heads(a, i);
        cache->keys[i] = head_cache(allocator, device, kv.count, device->context, kv.dim);
        cache->values[i] = head_cache(allocator, device, kv.count, kv.dim, device->context);
    }
    cache->history = floats(allocator, d->layers * d->taps, rq_round_up(d->channels, RQ_BLOCK));
    cache->states = floats(allocator, d->layers * d->value_heads,
                           rq_round_up(d->value_dim, RQ_PANEL) * d->key_dim);
    if (allocator->ok)
        return cache;
    rq_fail_in(error, "a context of %zu", device->context);
    rq_cpu_close_cache(device, cache);
    return NULL;
}

static void allocate_routing(struct allocator *allocator, rq_cpu_routing *routing,
                             const rq_architecture *a, size_t batch) {
    const size_t routes = batch * a->mixture.routes;
    routing->logits = floats(allocator, batch, a->mixture.experts);
    routing->shares = floats(allocator, batch, 1);
    routing->weights = floats(allocator, routes, 1);
    routing->routes = array(allocator, routes, sizeof(rq_route));
    routing->order = array(allocator, routes, sizeof(uint32_t));
    routing->row_of = array(allocator, routes, sizeof(uint32_t));
    routing->gathered = inputs(allocator, routes, a->hidden);
    routing->gated = inputs(allocator, routes, a->mixture.width);
    routing->results = floats(allocator, routes, a->hidden);
    routing->shared = floats(allocator, batch, a->hidden);
}

static void allocate_delta(struct allocator *allocator, rq_cpu_delta_buffers *delta,
                           const rq_delta_sizes *d, size_t batch) {
    delta->channels = floats(allocator, batch, d->channels);
    delta->gates = floats(allocator, batch, d->value_heads * d->value_dim);
    delta->rates = floats(allocator, batch, d->value_heads);
    delta->strengths = floats(allocator, batch, d->value_heads);
    delta->mixed = inputs(allocator, batch, d->value_heads * d->value_dim);
}

static void allocate_latent(struct allocator *allocator, rq_device *device, size_t batch) {
    const rq_latent_sizes *l = &device->architecture->latent;
    const size_t heads = device->architecture->heads;
    rq_cpu_latent_buffers *to = &device->latent;
    to->projected = floats(allocator, batch, rq_max(l->query_rank, l->rank + l->rope_dim));
    to->heads = floats(allocator, batch, heads * (l->plain_dim + l->rope_dim));
    to->queries = inputs(allocator, batch, l->query_rank);
    to->results = inputs(allocator, batch, heads * l->value_dim);
    to->plain_head = inputs(allocator, device->threads * batch, l->plain_dim);
    to->latent_head = inputs(allocator, device->threads * batch, l->rank);
}

bool rq_cpu_allocate(rq_device *device, rq_error *error) {
    const rq_architecture *a = device->architecture;
    const size_t context = device->context, batch = RQ_CPU_BATCH;
    struct allocator *allocator = &(struct allocator){&device->arena, error, true};
    device->stream = floats(allocator, batch, a->hidden);
    device->carried = floats(allocator, batch, a->carried);
    device->layer_inputs = floats(allocator, batch, a->layers * a->layer_input);
    device->sites = array(allocator, batch, sizeof(rq_token_site));
    for (size_t i = 0; i < RQ_MAX_ROPES; i++)
        device->turns[i] = floats(allocator, batch, a->ropes[i].dim);
    device->results = floats(allocator, batch, a->hidden);
    device->queries = floats(allocator, batch, a->heads * rq_query_stride(a, a->widest.head_dim));
    device->keys = floats(allocator, batch, a->widest.keys);
    device->values = floats(allocator, batch, a->widest.keys);
    device->normed = inputs(allocator, batch, a->hidden);
    device->mixed = inputs(allocator, batch, a->heads * a->widest.head_dim);
    device->gated =
        inputs(allocator, batch,
               rq_max(rq_max(a->widest.intermediate, a->layer_input), a->mixture.shared_width));
    device->scores = floats(allocator, device->threads * RQ_QUERY_TILE,
                            (rq_ceil_div(context, RQ_BLOCK) | 1) * RQ_BLOCK);
    allocate_routing(allocator, &device->routing, a, batch);
    allocate_delta(allocator, &device->delta, &a->delta, batch);
    allocate_latent(allocator, device, batch);
    return allocator->ok || rq_fail_in(error, "a context of %zu", context);
}
