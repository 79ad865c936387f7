/* The CPU back end's table, and the two ends of the forward pass. */
#include <string.h>

#include "model/rope.h"
#include "runtime/cpu/device.h"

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
        .threads = rq_threads(),
    };
    if (!architecture || rq_cpu_allocate(device, error))
        return device;
    close_device(device);
    return NULL;
}

static void find_turns(void *context, size_t token) {
    const rq_device *device = context;
    const rq_architecture *a = device->architecture;
    rq_rope_turns(a, device->batch->position + token, device->turns + token * a->rotary_dim);
}

static bool run(rq_device *device, const rq_batch *batch, rq_pass *pass, const void *model,
                rq_error *error) {
    const rq_architecture *a = device->architecture;
    const size_t stream_bytes = batch->count * a->hidden * sizeof(float);
    device->batch = batch;
    device->error = error;
    device->failed = false;
    if (batch->stream)
        memcpy(device->stream, batch->stream, stream_bytes);
    const size_t callers_threads = rq_set_threads(device->threads);
    rq_parallel_each(batch->count, find_turns, device);
    pass(device, model);
    rq_set_threads(callers_threads);
    if (batch->stream)
        memcpy(batch->stream, device->stream, stream_bytes);
    if (batch->next)
        *batch->next = rq_sample(device->logits, a->candidates, &batch->sampling, batch->draw);
    return !device->failed;
}

static void embed_token(void *context, size_t token) {
    const rq_cpu_block *block = context;
    const rq_device *device = block->device;
    rq_panels_unpack_row(block->weights, (size_t)device->batch->tokens[token],
                         device->stream + token * device->architecture->hidden);
}

static void embed(rq_device *device, const rq_matrix *table) {
    rq_parallel_each(device->batch->count, embed_token, &(rq_cpu_block){device, &table->panels});
}

static void predict(rq_device *device, const float *norm, const rq_matrix *head) {
    const rq_batch *batch = device->batch;
    rq_cpu_norm(device, norm);
    if (batch->logits)
        rq_cpu_apply(device, &(rq_cpu_target){{head, NULL}, batch->logits, false}, 1,
                     rq_cpu_batch_of(device, device->normed));
    if (batch->next)
        rq_cpu_apply(device, &(rq_cpu_target){{head, NULL}, device->logits, false}, 1,
                     rq_inputs_from(device->normed, batch->count - 1, 1));
}

struct unpacking {
    const rq_panels *panels;
    size_t first_row;
    float *values;
};

static void unpack_row(void *context, size_t row) {
    const struct unpacking *u = context;
    rq_panels_unpack_row(u->panels, u->first_row + row, u->values + row * u->panels->cols);
}

static bool dequantize(rq_device *device, const rq_matrix *matrix, size_t first_row, size_t rows,
                       float *values, rq_error *error) {
    (void)device, (void)error;
    rq_parallel_each(rows, unpack_row, &(struct unpacking){&matrix->panels, first_row, values});
    return true;
}

static bool multiply(rq_device *device, const rq_matrix *matrix, const float *vectors, size_t count,
                     float *outputs, rq_error *error) {
    const size_t cols = matrix->panels.cols;
    rq_arena arena = {0};
    rq_inputs inputs = {0};
    const bool ok = rq_cpu_allocate_inputs(&inputs, count, cols, &arena, error);
    for (size_t t = 0; ok && t < count; t++)
        memcpy(inputs.values + t * inputs.stride * RQ_BLOCK, vectors + t * cols,
               cols * sizeof(float));
    if (ok) {
        rq_cpu_round(device, inputs);
        rq_cpu_apply(device, &(rq_cpu_target){{matrix, NULL}, outputs, false}, 1, inputs);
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
    .load_stack = rq_cpu_load_stack,
    .delta = rq_cpu_delta,
    .mixture = rq_cpu_mixture,
};
