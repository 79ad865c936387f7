/* The forward pass, written once over the operations of a back end. */
#include <math.h>

#include "runtime/model.h"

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
    model->backend->embed(device, &weights->embedding);
    for (size_t i = 0; i < model->architecture.layers; i++)
        run_blocks(device, model, i, RQ_BOTH_BLOCKS);
    model->backend->predict(device, &weights->norm,
                            weights->head ? weights->head : weights->embedding.tokens);
}

bool rq_model_accepts(const rq_model *model, const int32_t *tokens, size_t count, size_t position,
                      rq_error *error) {
    if (position + count > model->context)
        return rq_fail_usage(error, "%zu tokens do not fit a context of %zu%s", position + count,
                             model->context, rq_window_remark(model, model->context));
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
    for (size_t s = 0; ok && s < batch->segment_count; s++) {
        int32_t *next = batch->segments[s].next;
        if (next && *next >= 0)
            *next = tokens[*next];
    }
    rq_scratch_free(&logits);
    return ok;
}

static bool accepts_batch(const rq_model *model, const rq_batch *batch, rq_error *error) {
    const int32_t *tokens = batch->tokens;
    for (size_t s = 0; s < batch->segment_count; tokens += batch->segments[s++].count)
        if (!rq_model_accepts(model, tokens, batch->segments[s].count, batch->segments[s].position,
                              error))
            return false;
    return true;
}

static bool check_choices(const rq_model *model, const rq_batch *batch, rq_error *error) {
    for (size_t s = 0; s < batch->segment_count; s++) {
        const rq_segment *segment = &batch->segments[s];
        if (segment->next && *segment->next < 0)
            return rq_fail(
                error,
                "%s: the logits at position %zu are not finite; requant-verify looks for "
                "the cause in the weights",
                model->checkpoint->path, segment->position + segment->count - 1);
    }
    return true;
}

bool rq_model_run(rq_model *model, const rq_batch *batch, rq_error *error) {
    if (!batch->segments) { /* GOING */
        rq_batch whole = *batch;
        whole.segments = &(rq_segment){model->cache, batch->count,    batch->position,
                                       batch->next,  batch->sampling, batch->draw};
        whole.segment_count = 1;
        return rq_model_run(model, &whole, error);
    }
    if (!accepts_batch(model, batch, error))
        return false;
    const bool ran = model->weights.candidates
                         ? run_partial(model, batch, error)
                         : model->backend->run(model->device, batch, forward, model, error);
    return ran && check_choices(model, batch, error);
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
        const rq_segment segment = {model->cache, piece.count, .position = piece.position};
        piece.segments = &segment;
        piece.segment_count = 1;
        ok = rq_proceed(model->canceller, error) &&
             model->backend->run(model->device, &piece, forward_layer,
                                 &(struct layer_pass){model, blocks}, error);
    }
    return ok;
}
