/* Checks a batch, and takes it through a loaded model. */
#include <math.h>

#include "runtime/forward.h"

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
    ok = ok && model->backend->run(model->device, &partial, rq_forward, model, error);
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
    if (!accepts_batch(model, batch, error))
        return false;
    const bool ran = model->weights.candidates
                         ? run_partial(model, batch, error)
                         : model->backend->run(model->device, batch, rq_forward, model, error);
    return ran && check_choices(model, batch, error);
}
