/* The reference back end's table: its buffers, its weights, and the two ends of the pass. */
#include <string.h>

#include "runtime/reference/device.h"

struct buffer {
    float **values;
    size_t rows, cols;
};

static bool allocate(const struct buffer *buffers, size_t count, rq_arena *arena, rq_error *error) {
    for (const struct buffer *buffer = buffers; buffer < buffers + count; buffer++)
        if (!(*buffer->values =
                  rq_arena_buffer(arena, buffer->rows, buffer->cols * sizeof(float), error)))
            return false;
    return true;
}

static bool allocate_buffers(rq_device *device, rq_error *error) {
    const rq_architecture *a = device->architecture;
    const rq_mixture_sizes *m = &a->mixture;
    const rq_delta_sizes *d = &a->delta;
    const size_t batch = RQ_REFERENCE_BATCH, tile = rq_min(device->context, RQ_REFERENCE_TILE);
    const size_t recalled = d->value_heads * d->value_dim;
    const size_t widest = rq_max(rq_max(a->widest.intermediate, a->layers * a->layer_input),
                                 rq_max(m->width, m->shared_width));
    const rq_latent_sizes *l = &a->latent;
    const size_t plain_heads = a->heads * rq_max(l->plain_dim + l->rope_dim, l->value_dim);
    const size_t mixed = rq_max(rq_max(a->heads * a->widest.head_dim, plain_heads), recalled);
    const struct buffer buffers[] = {
        {&device->stream, batch, a->hidden},
        {&device->carried, batch, a->carried},
        {&device->normed, batch, a->hidden},
        {&device->queries, batch, a->heads * rq_query_stride(a, a->widest.head_dim)},
        {&device->keys, batch, a->widest.keys},
        {&device->values, batch, a->widest.keys},
        {&device->mixed, batch, mixed},
        {&device->latents, batch, rq_max(l->query_rank, l->rank + l->rope_dim)},
        {&device->plain_heads, batch, plain_heads},
        {&device->routed, batch, a->hidden},
        {&device->gates, batch, rq_max(widest, recalled)},
        {&device->ups, batch, widest},
        {&device->router_logits, batch, m->experts},
        {&device->shares, batch, 1},
        {&device->gathered, batch, a->hidden},
        {&device->results, batch, a->hidden},
        {&device->channels, batch, d->channels},
        {&device->rates, batch, d->value_heads},
        {&device->strengths, batch, d->value_heads},
        {&device->scores, device->threads * tile, device->context},
        {&device->rounded, batch, rq_max(rq_max(a->hidden, widest), rq_max(mixed, l->query_rank))},
        {&device->logits, 1, a->candidates},
        {&device->expert, 3 * m->width, a->hidden},
    };
    if (!allocate(buffers, RQ_COUNT(buffers), &device->arena, error))
        return false;
    device->sites = rq_arena_alloc(&device->arena, batch, sizeof(rq_token_site), error);
    device->routes = rq_arena_alloc(&device->arena, batch * m->routes, sizeof(rq_route), error);
    device->order = rq_arena_alloc(&device->arena, batch * m->routes, sizeof(uint32_t), error);
    return device->sites && device->routes && device->order;
}

static void close_cache(rq_device *device, rq_cache *cache) {
    (void)device;
    rq_arena_free(&cache->arena);
}

static rq_cache *open_cache(rq_device *device, rq_error *error) {
    const rq_architecture *a = device->architecture;
    const rq_delta_sizes *d = &a->delta;
    rq_arena arena = {0};
    rq_cache *cache = rq_arena_alloc(&arena, 1, sizeof *cache, error);
    if (!cache)
        return NULL;
    cache->arena = arena;
    const struct buffer buffers[] = {
        {&cache->history, d->layers * d->taps, d->channels},
        {&cache->states, d->layers * d->key_dim, d->value_heads * d->value_dim},
    };
    bool ok = allocate(buffers, RQ_COUNT(buffers), &cache->arena, error);
    for (size_t i = 0; ok && i < a->attention_layers; i++) {
        const rq_heads kv = rq_cached_heads(a, i);
        const struct buffer both[] = {{&cache->keys[i], device->context, kv.count * kv.dim},
                                      {&cache->values[i], device->context, kv.count * kv.dim}};
        ok = allocate(both, RQ_COUNT(both), &cache->arena, error);
    }
    if (ok)
        return cache;
    close_cache(device, cache);
    return NULL;
}

static void unload(rq_device *device) {
    rq_arena_free(&device->loaded);
}

static void close_device(rq_device *device) {
    unload(device);
    rq_arena_free(&device->arena);
}

static rq_device *open_device(const rq_architecture *architecture, size_t context,
                              const rq_observer *observer, rq_error *error) {
    (void)observer;
    rq_arena arena = {0};
    rq_device *device = rq_arena_alloc(&arena, 1, sizeof *device, error);
    if (!device)
        return NULL;
    *device = (rq_device){arena, .architecture = architecture, .context = context,
                          .threads = rq_threads()};
    if (!architecture || allocate_buffers(device, error))
        return device;
    close_device(device);
    return NULL;
}

static void *take(rq_device *device, size_t size, rq_error *error) {
    void *memory;
#pragma omp critical(rq_reference_load)
    memory = rq_arena_buffer(&device->loaded, 1, size, error);
    return memory;
}

static const rq_matrix *load_matrix(rq_device *device, const rq_tensor *tensor, rq_error *error) {
    rq_matrix *matrix = take(device, sizeof *matrix, error);
    float *values = take(device, rq_shape_count(&tensor->shape) * sizeof(float), error);
    if (!matrix || !values || !rq_decode_tensor(tensor, values, rq_isa_best(), error))
        return NULL;
    *matrix = (rq_matrix){rq_tensor_rows(tensor), rq_tensor_cols(tensor), values,
                          .rounding = tensor->rounding};
    return matrix;
}

static const rq_stack *load_stack(rq_device *device, const rq_tensor *tensor, size_t resident,
                                  rq_error *error) {
    (void)resident;
    rq_stack *stack = take(device, sizeof *stack, error);
    if (!stack || !rq_check_tensor(tensor, error))
        return NULL;
    stack->tensor = tensor;
    return stack;
}

static const float *load_vector(rq_device *device, const rq_tensor *tensor, rq_error *error) {
    const rq_matrix *row = load_matrix(device, tensor, error);
    return row ? row->values : NULL;
}

static bool run(rq_device *device, const rq_batch *batch, rq_pass *pass, const void *model,
                rq_error *error) {
    device->batch = batch;
    device->error = error;
    device->failed = device->ended = false;
    rq_find_sites(batch, device->sites);
    rq_take_stream(device->architecture, batch, device->stream, device->carried);
    const size_t callers_threads = rq_set_threads(device->threads);
    pass(device, model);
    rq_set_threads(callers_threads);
    if (!device->ended)
        rq_give_stream(device->architecture, batch, device->stream, device->carried);
    device->batch = NULL;
    return !device->failed;
}

static void embed_layer_inputs(rq_device *device, const rq_embedding *embedding) {
    const rq_architecture *a = device->architecture;
    const size_t count = device->batch->count, size = embedding->layer_table->cols;
    rq_reference_apply(device, &(rq_linear){embedding->layer_projection, NULL}, device->stream,
                       count, device->gates, false);
    for (size_t t = 0; t < count; t++) {
        const float *row = embedding->layer_table->values + (size_t)device->batch->tokens[t] * size;
        float *inputs = memcpy(device->carried + t * a->carried, row, size * sizeof(float));
        rq_mix_layer_inputs(a, embedding, inputs, device->gates + t * size);
    }
}

static void embed(rq_device *device, const rq_embedding *embedding) {
    const rq_architecture *a = device->architecture;
    for (size_t t = 0; t < device->batch->count; t++) {
        const float *row = embedding->tokens->values + (size_t)device->batch->tokens[t] * a->hidden;
        float *stream = device->stream + t * a->hidden;
        for (size_t i = 0; i < a->hidden; i++)
            stream[i] = row[i] * a->embedding_scale;
        if (embedding->positions)
            rq_add_scaled(stream,
                          embedding->positions->values + device->sites[t].position * a->hidden, 1,
                          a->hidden);
    }
    if (a->layer_input)
        embed_layer_inputs(device, embedding);
}

static void find_logits(rq_device *device, const rq_matrix *head, size_t first, size_t count,
                        float *logits) {
    const float cap = device->architecture->logit_cap;
    rq_reference_apply(device, &(rq_linear){head, NULL}, device->normed + first * head->cols, count,
                       logits, false);
    for (size_t i = 0; cap != 0 && i < count * head->rows; i++)
        logits[i] = rq_capped(logits[i], cap);
}

static void predict(rq_device *device, const rq_norm *norm, const rq_matrix *head) {
    const rq_batch *batch = device->batch;
    const rq_projection readers = {.readers = {batch->logits ? head : NULL}};
    if (!rq_reference_begin_block(device, norm, readers))
        return;
    if (batch->logits)
        find_logits(device, head, 0, batch->count, batch->logits);
    size_t end = 0;
    for (const rq_segment *segment = batch->segments; end < batch->count; segment++) {
        end += segment->count;
        if (!segment->next)
            continue;
        find_logits(device, head, end - 1, 1, device->logits);
        *segment->next = rq_sample(device->logits, head->rows, &segment->sampling, segment->draw);
    }
}

static bool dequantize(rq_device *device, const rq_matrix *matrix, size_t first_row, size_t rows,
                       float *values, rq_error *error) {
    (void)device, (void)error;
    memcpy(values, matrix->values + first_row * matrix->cols, rows * matrix->cols * sizeof(float));
    return true;
}

static bool multiply(rq_device *device, const rq_matrix *matrix, const float *inputs, size_t count,
                     float *outputs, rq_error *error) {
    (void)device, (void)error;
    rq_reference_apply(device, &(rq_linear){matrix, NULL}, inputs, count, outputs, false);
    return true;
}

static rq_encoding storage(rq_encoding encoding) {
    (void)encoding;
    return rq_plain_encoding(RQ_F32);
}

const rq_backend rq_reference_backend = {
    .name = "reference",
    .max_batch = RQ_REFERENCE_BATCH,
    .storage = storage,
    .open = open_device,
    .close = close_device,
    .open_cache = open_cache,
    .close_cache = close_cache,
    .load_matrix = load_matrix,
    .load_vector = load_vector,
    .unload = unload,
    .run = run,
    .embed = embed,
    .project = rq_reference_project,
    .attend = rq_reference_attend,
    .feed_forward = rq_reference_feed_forward,
    .end_layer = rq_reference_end_layer,
    .predict = predict,
    .checks.dequantize = dequantize,
    .checks.multiply = multiply,
    .load_stack = load_stack,
    .delta = rq_reference_delta,
    .mixture = rq_reference_mixture,
};
