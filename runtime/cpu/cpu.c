/* The CPU back end's table: its buffers, and the two ends of the forward pass. */
#include <omp.h>
#include <string.h>

#include "runtime/cpu/device.h"
#include "runtime/rope.h"

static bool allocate_floats(float **floats, size_t rows, size_t cols, rq_arena *arena,
                            rq_error *error) {
    return (*floats = rq_arena_buffer(arena, rows, cols * sizeof(float), error));
}

static bool allocate_inputs(rq_inputs *inputs, size_t count, size_t cols, rq_arena *arena,
                            rq_error *error) {
    inputs->stride = rq_ceil_div(cols, RQ_BLOCK);
    inputs->rounded = rq_arena_buffer(arena, count, inputs->stride * sizeof(rq_rounded), error);
    return inputs->rounded &&
           allocate_floats(&inputs->values, count, inputs->stride * RQ_BLOCK, arena, error);
}

static bool allocate_cache(rq_device *device, rq_panels *cache, size_t rows, size_t cols,
                           rq_error *error) {
    const rq_architecture *a = device->architecture;
    *cache = rq_panels_for(rq_plain_encoding(RQ_F16), rows, cols);
    cache->data = rq_arena_buffer(&device->arena, a->layers * a->kv_heads,
                                  cache->count * cache->panel_bytes, error);
    return cache->data || rq_fail_in(error, "a context of %zu", device->context);
}

static bool allocate_buffers(rq_device *device, rq_error *error) {
    const rq_architecture *a = device->architecture;
    rq_arena *arena = &device->arena;
    const size_t context = device->context, batch = rq_min(context, RQ_CPU_BATCH);
    const size_t queries = a->heads * a->head_dim, keys = a->kv_heads * a->head_dim;
    return allocate_floats(&device->stream, batch, a->hidden, arena, error) &&
           allocate_floats(&device->turns, batch, a->head_dim, arena, error) &&
           allocate_floats(&device->queries, batch, queries, arena, error) &&
           allocate_floats(&device->keys, batch, keys, arena, error) &&
           allocate_floats(&device->values, batch, keys, arena, error) &&
           allocate_inputs(&device->normed, batch, a->hidden, arena, error) &&
           allocate_inputs(&device->mixed, batch, queries, arena, error) &&
           allocate_inputs(&device->gated, batch, a->intermediate, arena, error) &&
           allocate_cache(device, &device->key_cache, context, a->head_dim, error) &&
           allocate_cache(device, &device->value_cache, a->head_dim, context, error) &&
           allocate_floats(&device->scores, device->threads * RQ_QUERY_TILE,
                           (device->key_cache.count | 1) * RQ_BLOCK, arena, error) &&
           allocate_floats(&device->logits, 1, a->vocabulary, arena, error);
}

static void unload(rq_device *device) {
    rq_arena_free(&device->store.arena);
    device->store.left = 0;
}

static void close_device(rq_device *device) {
    unload(device);
    rq_arena_free(&device->arena);
}

static rq_device *open_device(const rq_architecture *architecture, size_t context,
                              const rq_observer *observer, rq_error *error) {
    rq_arena arena = {0};
    rq_device *device = rq_arena_alloc(&arena, 1, sizeof *device, error);
    if (!device)
        return NULL;
    *device = (rq_device){
        .arena = arena,
        .observer = observer,
        .kernels = rq_cpu_kernels_for(rq_isa_best()),
        .architecture = architecture,
        .context = context,
        .threads = (size_t)omp_get_max_threads(),
    };
    if (!architecture || allocate_buffers(device, error))
        return device;
    close_device(device);
    return NULL;
}

static bool run(rq_device *device, const rq_batch *batch, rq_pass *pass, const void *model,
                rq_error *error) {
    (void)error;
    device->batch = batch;
#pragma omp parallel num_threads(device->threads)
    pass(device, model);
    if (batch->next)
        *batch->next = rq_sample(device->logits, device->architecture->vocabulary, &batch->sampling,
                                 batch->draw);
    return true;
}

static void embed(rq_device *device, const rq_matrix *table) {
    const rq_architecture *a = device->architecture;
    const rq_batch *batch = device->batch;
#pragma omp for
    for (size_t t = 0; t < batch->count; t++) {
        rq_panels_unpack_row(&table->panels, (size_t)batch->tokens[t],
                             device->stream + t * a->hidden);
        rq_rope_turns(a, batch->position + t, device->turns + t * a->head_dim);
    }
}

static void predict(rq_device *device, const float *norm, const rq_matrix *head) {
    const rq_batch *batch = device->batch;
    rq_inputs inputs = device->normed;
    rq_cpu_norm(device, norm);
    if (batch->logits)
        rq_cpu_apply(device, &(rq_cpu_target){{head, NULL}, batch->logits, false}, 1, inputs,
                     batch->count);
    if (batch->next) {
        inputs.values += (batch->count - 1) * inputs.stride * RQ_BLOCK;
        inputs.rounded += (batch->count - 1) * inputs.stride;
        rq_cpu_apply(device, &(rq_cpu_target){{head, NULL}, device->logits, false}, 1, inputs, 1);
    }
}

static bool dequantize(rq_device *device, const rq_matrix *matrix, size_t first_row, size_t rows,
                       float *values, rq_error *error) {
    (void)device, (void)error;
#pragma omp parallel for
    for (size_t row = 0; row < rows; row++)
        rq_panels_unpack_row(&matrix->panels, first_row + row, values + row * matrix->panels.cols);
    return true;
}

static bool multiply(rq_device *device, const rq_matrix *matrix, const float *vectors, size_t count,
                     float *outputs, rq_error *error) {
    const size_t cols = matrix->panels.cols;
    rq_arena arena = {0};
    rq_inputs inputs = {0};
    const bool ok = allocate_inputs(&inputs, count, cols, &arena, error);
    for (size_t t = 0; ok && t < count; t++)
        memcpy(inputs.values + t * inputs.stride * RQ_BLOCK, vectors + t * cols,
               cols * sizeof(float));
    if (ok) {
#pragma omp parallel
        {
            rq_cpu_round(device, &inputs, count);
            rq_cpu_apply(device, &(rq_cpu_target){{matrix, NULL}, outputs, false}, 1, inputs,
                         count);
        }
    }
    rq_arena_free(&arena);
    return ok;
}

const rq_backend rq_cpu_backend = {
    .name = "cpu",
    .max_batch = RQ_CPU_BATCH,
    .open = open_device,
    .close = close_device,
    .load_matrix = rq_cpu_load_matrix,
    .load_vector = rq_cpu_load_vector,
    .unload = unload,
    .run = run,
    .embed = embed,
    .project = rq_cpu_project,
    .attend = rq_cpu_attend,
    .feed_forward = rq_cpu_feed_forward,
    .predict = predict,
    .dequantize = dequantize,
    .multiply = multiply,
};
