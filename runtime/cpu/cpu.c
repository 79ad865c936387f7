/* The CPU back end's table, and the two ends of the forward pass. */
#include <pthread.h>
#include <string.h>

#include "model/rope.h"
#include "runtime/cpu/device.h"

static void unload(rq_device *device) {
    rq_arena_free(&device->store.arena);
    device->store.left = 0;
    device->store.takes_pairs = device->store.takes_bytes = false;
    device->rotator = NULL;
}

static void close_device(rq_device *device) {
    unload(device);
    rq_scratch_free(&device->logits);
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
    if (rq_cpu_choose_prefill(device, error) && (!architecture || rq_cpu_allocate(device, error)))
        return device;
    close_device(device);
    return NULL;
}

static bool keeps_prompts_apart(const rq_device *device) {
    return device->store.takes_pairs;
}

static void choose_pairs(rq_device *device, bool wanted) {
    device->makes_pairs = device->bf16 || (wanted && device->store.takes_pairs);
}

static void find_turns(void *context, size_t token) {
    const rq_device *device = context;
    const rq_architecture *a = device->architecture;
    for (size_t i = 0; i < RQ_MAX_ROPES; i++)
        rq_rope_turns(&a->ropes[i], device->sites[token].position,
                      device->turns[i] + token * a->ropes[i].dim);
}

static bool run(rq_device *device, const rq_batch *batch, rq_pass *pass, const void *model,
                rq_error *error) {
    const rq_architecture *a = device->architecture;
    device->batch = batch;
    device->error = error;
    device->failed = device->ended = false;
    choose_pairs(device, batch->all_prompts);
    rq_find_sites(batch, device->sites);
    rq_take_stream(a, batch, device->stream, device->carried);
    const size_t callers_threads = rq_set_threads(device->threads);
    rq_parallel_each(batch->count, find_turns, device);
    pass(device, model);
    rq_set_threads(callers_threads);
    if (!device->ended)
        rq_give_stream(a, batch, device->stream, device->carried);
    return !device->failed;
}

static void embed_token(void *context, size_t token) {
    const rq_device *device = ((const rq_cpu_block *)context)->device;
    const rq_embedding *embedding = ((const rq_cpu_block *)context)->weights;
    const rq_architecture *a = device->architecture;
    float *stream = device->stream + token * a->hidden, *row = device->results + token * a->hidden;
    rq_panels_unpack_row(&embedding->tokens->panels, (size_t)device->batch->tokens[token], stream);
    for (size_t i = 0; i < a->hidden; i++)
        stream[i] *= a->embedding_scale;
    if (!embedding->positions)
        return;
    rq_panels_unpack_row(&embedding->positions->panels, device->sites[token].position, row);
    rq_add_scaled(stream, row, 1, a->hidden);
}

static void embed_layer_inputs(void *context, size_t token) {
    const rq_device *device = ((const rq_cpu_block *)context)->device;
    const rq_embedding *embedding = ((const rq_cpu_block *)context)->weights;
    const rq_panels *table = &embedding->layer_table->panels;
    float *inputs = device->carried + token * device->architecture->carried;
    rq_panels_unpack_row(table, (size_t)device->batch->tokens[token], inputs);
    rq_mix_layer_inputs(device->architecture, embedding, inputs,
                        device->layer_inputs + token * table->cols);
}

static void embed(rq_device *device, const rq_embedding *embedding) {
    rq_parallel_each(device->batch->count, embed_token, &(rq_cpu_block){device, embedding});
    if (!embedding->layer_table)
        return;
    const rq_cpu_target target = {{embedding->layer_projection, NULL},
                                  .outputs = device->layer_inputs};
    rq_cpu_norm_stream(device, &(rq_norm){0});
    rq_cpu_apply(device, &target, 1, rq_cpu_batch_of(device, device->normed));
    rq_parallel_each(device->batch->count, embed_layer_inputs, &(rq_cpu_block){device, embedding});
}

static void find_logits(rq_device *device, const rq_matrix *head, size_t count, float *logits) {
    const rq_cpu_target target = {{head, NULL}, logits, .cap = device->architecture->logit_cap};
    rq_cpu_apply(device, &target, 1, rq_inputs_from(device->normed, 0, count));
}

struct sampling {
    const rq_segment *segments[RQ_CPU_BATCH];
    float *logits;
    size_t candidates;
};

static void sample_segment(void *context, size_t index) {
    const struct sampling *work = context;
    const rq_segment *segment = work->segments[index];
    *segment->next = rq_sample(work->logits + index * work->candidates, work->candidates,
                               &segment->sampling, segment->draw);
}

/* The last tokens of all segments go through the head together, so that it is read once. */
static void sample(rq_device *device, const rq_norm *norm, const rq_matrix *head) {
    struct sampling work = {.candidates = head->panels.rows};
    size_t count = 0, end = 0;
    for (const rq_segment *segment = device->batch->segments; end < device->batch->count;
         segment++) {
        end += segment->count;
        if (segment->next) {
            rq_cpu_norm_token(device, norm, end - 1, count);
            work.segments[count++] = segment;
        }
    }
    if (!count)
        return;
    if (!rq_scratch_reserve(&device->logits, count * work.candidates * sizeof(float),
                            device->error)) {
        device->failed = true;
        return;
    }
    find_logits(device, head, count, work.logits = device->logits.data);
    rq_parallel_each(count, sample_segment, &work);
}

static void predict(rq_device *device, const rq_norm *norm, const rq_matrix *head) {
    const rq_batch *batch = device->batch;
    if (batch->logits && rq_cpu_begin_block(device, norm, (rq_projection){.readers = {head}}))
        find_logits(device, head, batch->count, batch->logits);
    if (!device->ended)
        sample(device, norm, head);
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

/* A check with so many inputs gets the arithmetic of a prompt. */
enum { PROMPT_LIKE = 16 };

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
        const size_t callers_threads = rq_set_threads(device->threads);
        choose_pairs(device, count >= PROMPT_LIKE);
        rq_cpu_round(device, inputs);
        rq_cpu_apply(device, &(rq_cpu_target){{matrix, NULL}, .outputs = outputs}, 1, inputs);
        rq_set_threads(callers_threads);
    }
    rq_arena_free(&arena);
    return ok;
}

const rq_backend rq_cpu_backend = {
    .name = "cpu",
    .max_batch = RQ_CPU_BATCH,
    .storage = rq_panel_storage,
    .open = open_device,
    .close = close_device,
    .open_cache = rq_cpu_open_cache,
    .close_cache = rq_cpu_close_cache,
    .load_matrix = rq_cpu_load_matrix,
    .load_vector = rq_cpu_load_vector,
    .unload = unload,
    .keeps_prompts_apart = keeps_prompts_apart,
    .run = run,
    .embed = embed,
    .project = rq_cpu_project,
    .attend = rq_cpu_attend,
    .feed_forward = rq_cpu_feed_forward,
    .end_layer = rq_cpu_end_layer,
    .predict = predict,
    .checks.dequantize = dequantize,
    .checks.multiply = multiply,
    .load_stack = rq_cpu_load_stack,
    .delta = rq_cpu_delta,
    .mixture = rq_cpu_mixture,
};

static rq_device *open_bf16_device(const rq_architecture *architecture, size_t context,
                                   const rq_observer *observer, rq_error *error) {
    rq_device *device = open_device(architecture, context, observer, error);
    if (device)
        device->bf16 = rq_bf16_units();
    return device;
}

static rq_backend bf16_backend;

static void derive_bf16_backend(void) {
    bf16_backend = rq_cpu_backend;
    bf16_backend.name = "cpu-bf16";
    bf16_backend.storage = rq_bf16_storage;
    bf16_backend.open = open_bf16_device;
}

const rq_backend *rq_bf16_backend(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, derive_bf16_backend);
    return rq_bf16_units() ? &bf16_backend : NULL;
}
