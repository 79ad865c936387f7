#include "runtime/model.h"

enum { DEFAULT_CONTEXT = 8192 };

static void forward(rq_device *device, const void *context) {
    const rq_model *model = context;
    const rq_backend *backend = model->backend;
    const rq_weights *weights = &model->weights;
    backend->embed(device, weights->embedding);
    for (size_t i = 0; i < model->architecture.layers; i++) {
        backend->project(device, &weights->layers[i].attention);
        backend->attend(device, &weights->layers[i].attention);
        backend->feed_forward(device, &weights->layers[i].feed_forward);
    }
    backend->predict(device, weights->norm, weights->head);
}

static bool describe(rq_model *model, size_t context, rq_error *error) {
    const rq_checkpoint *checkpoint = model->checkpoint;
    if (!checkpoint->config)
        return rq_fail(error, "%s: running a model needs its config.json, which is missing",
                       checkpoint->path);
    if (!rq_architecture_read(&model->architecture, checkpoint->config, error))
        return rq_fail_in(error, "%s/config.json", checkpoint->directory);
    const size_t limit = model->architecture.max_context;
    if (context > limit)
        return rq_fail_usage(error, "a context of %zu is past this model's limit of %zu", context,
                             limit);
    model->context = context ? context : rq_min(limit, DEFAULT_CONTEXT);
    return rq_weights_bind(&model->weights, checkpoint, &model->architecture, &model->arena, error);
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

bool rq_model_load(rq_model *model, const rq_backend *backend, const rq_observer *observer,
                   rq_error *error) {
    model->backend = backend;
    model->device = backend->open(&model->architecture, model->context, observer, error);
    return model->device &&
           rq_weights_load(&model->weights, backend, model->device, observer, error);
}

void rq_model_close(rq_model *model) {
    if (!model)
        return;
    if (model->device)
        model->backend->close(model->device);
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

bool rq_model_run(rq_model *model, const rq_batch *batch, rq_error *error) {
    if (!rq_model_accepts(model, batch->tokens, batch->count, batch->position, error) ||
        !model->backend->run(model->device, batch, forward, model, error))
        return false;
    return !batch->next || *batch->next >= 0 ||
           rq_fail(error,
                   "%s: the logits at position %zu are not finite; requant-verify looks for the "
                   "cause in the weights",
                   model->checkpoint->path, batch->position + batch->count - 1);
}
