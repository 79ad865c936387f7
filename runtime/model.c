#include "runtime/model.h"

#include <math.h>

#include "base/memory.h"
#include "runtime/load.h"

enum { DEFAULT_CONTEXT = 8192 };

static void run_blocks(rq_device *device, const rq_model *model, size_t index, rq_blocks blocks) {
    const rq_backend *backend = model->backend;
    const rq_layer *layer = &model->weights.layers[index];
    const rq_layer_kind kind = model->architecture.kinds[index];
    if (blocks & RQ_FIRST_BLOCK && kind.delta) {
        backend->delta(device, &layer->delta);
    } else if (blocks & RQ_FIRST_BLOCK) {
        backend->project(device, &layer->attention);
        backend->attend(device, &layer->attention);
    }
    if (blocks & RQ_SECOND_BLOCK && kind.mixture)
        backend->mixture(device, &layer->mixture);
    else if (blocks & RQ_SECOND_BLOCK)
        backend->feed_forward(device, &layer->feed_forward);
}

static void forward(rq_device *device, const void *context) {
    const rq_model *model = context;
    const rq_weights *weights = &model->weights;
    model->backend->embed(device, weights->embedding);
    for (size_t i = 0; i < model->architecture.layers; i++)
        run_blocks(device, model, i, RQ_BOTH_BLOCKS);
    model->backend->predict(device, weights->norm,
                            weights->head ? weights->head : weights->embedding);
}

/* A GGUF has Llama 3's rope scaling as a tensor, which stays one when it is converted. */
static bool divide_frequencies(rq_architecture *a, const rq_checkpoint *checkpoint,
                               rq_error *error) {
    const rq_tensor *tensor = rq_checkpoint_find_logical(checkpoint, "rope_freqs.weight");
    const size_t pairs = a->head_dim / 2;
    float divisors[RQ_COUNT(a->rope_frequencies)];
    if (!tensor)
        return true;
    bool valid = rq_shape_equal(&tensor->shape, &(rq_shape){1, {pairs}});
    if (valid && !rq_decode_tensor(tensor, divisors, RQ_ISA_SCALAR, error))
        return false;
    for (size_t i = 0; valid && i < pairs; i++) {
        valid = divisors[i] > 0;
        a->rope_frequencies[i] /= divisors[i];
    }
    return valid || rq_fail(error, "%s: %s must hold %zu numbers above zero",
                            rq_tensor_path(tensor), tensor->name, pairs);
}

static bool describe(rq_model *model, size_t context, rq_error *error) {
    const rq_checkpoint *checkpoint = model->checkpoint;
    const rq_side_source sides = rq_checkpoint_sides(checkpoint);
    if (!checkpoint->config)
        return rq_fail(error, "%s: running a model needs its config.json, which is missing",
                       checkpoint->path);
    if (!rq_architecture_read(&model->architecture, checkpoint->config, error))
        return rq_fail_in_side_file(&sides, "config.json", error);
    if (!divide_frequencies(&model->architecture, checkpoint, error))
        return false;
    const size_t limit = model->architecture.max_context;
    if (context > limit)
        return rq_fail_usage(error, "a context of %zu is past this model's limit of %zu", context,
                             limit);
    model->context = context ? context : rq_min(limit, DEFAULT_CONTEXT);
    return rq_weights_bind(&model->weights, checkpoint, checkpoint, &model->architecture,
                           &model->arena, error);
}

rq_model *rq_model_open(const rq_checkpoint *checkpoint, size_t context, rq_error *error) {
    rq_arena arena = {0};
    rq_model *model = rq_arena_alloc(&arena, 1, sizeof *model, error);
    if (!model)
        return NULL;
    *model = (rq_model){arena, .checkpoint = checkpoint};
    if (describe(model, context, error))
        return model;
    rq_model_close(model);
    return NULL;
}

bool rq_model_take_experts(rq_model *model, const rq_checkpoint *experts, rq_error *error) {
    if (!model->architecture.mixture.experts)
        return rq_fail_usage(error, "%s has no routed experts", model->checkpoint->path);
    return rq_weights_bind(&model->weights, model->checkpoint, experts, &model->architecture,
                           &model->arena, error);
}

static bool open_device(rq_model *model, const rq_backend *backend, const rq_observer *observer,
                        rq_error *error) {
    model->backend = backend;
    return (model->device = backend->open(&model->architecture, model->context, observer, error));
}

/* The driver and cuBLAS allocate more as they go, so by default they are left some of what is free.
 */
static bool place_on_gpu(rq_model *model, const rq_backend *backend, const rq_observer *observer,
                         rq_error *error) {
    enum { MAX_HEADROOM = 512 << 20 };
    uint64_t available;
    if (!backend->free_memory(&available, error))
        return false;
    if (model->vram > available)
        rq_warn(observer, "--vram is %s, but the GPU has only %s free",
                rq_size_label(model->vram).text, rq_size_label(available).text);
    const uint64_t budget = model->vram && model->vram <= available
                                ? model->vram
                                : available - rq_min(available / 16, MAX_HEADROOM);
    return rq_placement_make(&model->placement, &model->weights, &model->architecture,
                             model->context, budget, error) &&
           rq_placement_check(&model->placement, error);
}

bool rq_model_load(rq_model *model, const rq_backend *backend, const rq_observer *observer,
                   rq_error *error) {
    rq_weights *weights = &model->weights;
    if (backend == &rq_cpu_backend)
        rq_budget_experts(weights, &model->architecture, model->context,
                          model->memory ? model->memory : rq_available_memory() / 8 * 7, observer);
    for (size_t i = 0; i < weights->slot_count; i++)
        model->loaded_bytes += rq_tensor_bytes(weights->slots[i].tensor);
    if ((backend->follow && !place_on_gpu(model, backend, observer, error)) ||
        !open_device(model, backend, observer, error) ||
        (backend->follow && !backend->follow(model->device, &model->placement, error)))
        return false;
    const double started = rq_now();
    const bool ok = rq_load_slots(weights->slots, weights->slot_count, backend, model->device,
                                  observer, &model->loaded, error);
    model->load_seconds = rq_now() - started;
    return ok;
}

void rq_model_close(rq_model *model) {
    if (!model)
        return;
    if (model->device)
        model->backend->close(model->device);
    rq_arena_free(&model->loaded);
    rq_arena_free(&model->arena);
}

bool rq_model_accepts(const rq_model *model, const int32_t *tokens, size_t count, size_t position,
                      rq_error *error) {
    if (position + count > model->context)
        return rq_fail_usage(error, "%zu tokens do not fit a context of %zu", position + count,
                             model->context);
    for (size_t i = 0; i < count; i++)
        if (tokens[i] < 0 || (size_t)tokens[i] >= model->architecture.vocabulary)
            return rq_fail_usage(error, "token %d is outside the model's vocabulary of %zu",
                                 tokens[i], model->architecture.vocabulary);
    return true;
}

/* A partial head's results go to its tokens' places, and all other tokens get a logit of −∞. */
static bool run_partial(rq_model *model, const rq_batch *batch, rq_error *error) {
    const size_t candidates = model->architecture.candidates;
    const size_t vocabulary = model->architecture.vocabulary;
    const int32_t *tokens = model->weights.candidates;
    rq_scratch logits = {0};
    bool ok = !batch->logits ||
              rq_scratch_reserve(&logits, batch->count * candidates * sizeof(float), error);
    rq_batch partial = *batch;
    partial.logits = logits.data;
    ok = ok && model->backend->run(model->device, &partial, forward, model, error);
    for (size_t t = 0; ok && batch->logits && t < batch->count; t++) {
        for (size_t id = 0; id < vocabulary; id++)
            batch->logits[t * vocabulary + id] = -INFINITY;
        for (size_t i = 0; i < candidates; i++)
            batch->logits[t * vocabulary + (size_t)tokens[i]] = partial.logits[t * candidates + i];
    }
    if (ok && batch->next && *batch->next >= 0)
        *batch->next = tokens[*batch->next];
    free(logits.data);
    return ok;
}

bool rq_model_run(rq_model *model, const rq_batch *batch, rq_error *error) {
    if (!rq_model_accepts(model, batch->tokens, batch->count, batch->position, error) ||
        !(model->weights.candidates
              ? run_partial(model, batch, error)
              : model->backend->run(model->device, batch, forward, model, error)))
        return false;
    return !batch->next || *batch->next >= 0 ||
           rq_fail(error,
                   "%s: the logits at position %zu are not finite; requant-verify looks for the "
                   "cause in the weights",
                   model->checkpoint->path, batch->position + batch->count - 1);
}

bool rq_model_stream(rq_model *model, const rq_backend *backend, const rq_observer *observer,
                     rq_error *error) {
    rq_architecture *a = &model->architecture;
    model->canceller = observer;
    a->attention_layers = rq_min(a->attention_layers, 1);
    a->delta.layers = rq_min(a->delta.layers, 1);
    for (size_t i = 0; i < a->layers; i++)
        model->weights.layers[i].attention.layer = model->weights.layers[i].delta.layer = 0;
    return open_device(model, backend, observer, error);
}

bool rq_model_load_layer(rq_model *model, size_t layer, rq_error *error) {
    const rq_layer *wanted = &model->weights.layers[model->layer = layer];
    model->backend->unload(model->device);
    rq_arena_free(&model->loaded);
    return rq_load_slots(model->weights.slots + wanted->first_slot, wanted->slot_count,
                         model->backend, model->device, NULL, &model->loaded, error);
}

struct layer_pass {
    const rq_model *model;
    rq_blocks blocks;
};

static void forward_layer(rq_device *device, const void *context) {
    const struct layer_pass *pass = context;
    run_blocks(device, pass->model, pass->model->layer, pass->blocks);
}

bool rq_model_run_layer(rq_model *model, const rq_batch *batch, rq_blocks blocks, rq_error *error) {
    const rq_architecture *a = &model->architecture;
    rq_batch piece = *batch;
    bool ok = true;
    for (piece.position = 0; ok && piece.position < batch->count; piece.position += piece.count) {
        piece.count = rq_min(batch->count - piece.position, model->backend->max_batch);
        piece.stream = batch->stream + piece.position * a->hidden;
        piece.routes = batch->routes ? batch->routes + piece.position * a->mixture.routes : NULL;
        ok = rq_proceed(model->canceller, error) &&
             model->backend->run(model->device, &piece, forward_layer,
                                 &(struct layer_pass){model, blocks}, error);
    }
    return ok;
}
