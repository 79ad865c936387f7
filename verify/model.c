#include "verify/model.h"

#include "verify/advice.h"
#include "verify/passes.h"
#include "verify/scores.h"
#include "verify/tokens.h"

enum { DEFAULT_CONTEXT = 512 };

static bool have_same_layers(const rq_model *a, const rq_model *b) {
    const rq_architecture *x = &a->architecture, *y = &b->architecture;
    bool same = x->layers == y->layers && x->hidden == y->hidden &&
                x->vocabulary == y->vocabulary && x->candidates == y->candidates &&
                x->mixture.routes == y->mixture.routes && x->norm_type == y->norm_type &&
                x->learned_positions == y->learned_positions;
    for (size_t i = 0; same && i < x->layers; i++) {
        const rq_layer *ours = &a->weights.layers[i], *theirs = &b->weights.layers[i];
        same = ours->slot_count == theirs->slot_count;
        for (size_t j = 0; same && j < ours->slot_count; j++) {
            const rq_tensor *left = a->weights.slots[ours->first_slot + j].tensor;
            const rq_tensor *right = b->weights.slots[theirs->first_slot + j].tensor;
            same = left->module == right->module && rq_shape_equal(&left->shape, &right->shape);
        }
    }
    return same;
}

/* The two as their headers describe them. */
struct models {
    rq_model *model, *source;
};

/* Leaves `models->model` NULL where a failure takes the place of the measurement. */
static bool open_models(struct models *models, rq_report *report, const rq_checkpoint *model,
                        const rq_checkpoint *source, size_t context, rq_error *error) {
    const rq_failure failure = {.check = "architecture"};
    rq_error cause;
    if (!(models->source = rq_model_open(source, context, &cause)) ||
        !(models->model = rq_model_open(model, context, &cause))) {
        /* An error would hide the failures that name each tensor at fault. */
        if (report->failure_count && cause.status != RQ_BAD_USAGE)
            return rq_report_failure(report, failure, error, "%s", cause.message);
        *error = cause;
        return false;
    }
    if (!have_same_layers(models->model, models->source)) {
        rq_model_close(models->model);
        models->model = NULL;
        return rq_report_failure(report, failure, error,
                                 "%s has other layers or sizes than %s, so they were not run",
                                 model->path, source->path);
    }
    return true;
}

static bool open_pair(rq_pair *pair, const struct models *models, size_t context,
                      const rq_backend *backend, rq_error *error) {
    const rq_backend *reference = &rq_reference_backend;
    const rq_checkpoint *model = models->model->checkpoint, *source = models->source->checkpoint;
    if (!(pair->source = rq_streamer_open(source, context, reference, pair->observer, error)) ||
        !(pair->model = rq_streamer_open(model, context, backend, pair->observer, error)))
        return false;
    pair->floats = backend == reference
                       ? pair->model
                       : rq_streamer_open(model, context, reference, pair->observer, error);
    return pair->floats;
}

static void close_pair(const rq_pair *pair) {
    if (pair->floats != pair->model)
        rq_streamer_close(pair->floats);
    rq_streamer_close(pair->model);
    rq_streamer_close(pair->source);
}

static bool measure(rq_pair *pair, const struct models *models, const rq_text_check *check,
                    rq_text *text, rq_arena *arena, rq_error *error) {
    rq_report *report = pair->report;
    const size_t limit = rq_min(models->source->context, models->model->context);
    const size_t context = check->context ? check->context : rq_min(DEFAULT_CONTEXT, limit);
    if (!rq_read_text(text, report, models->model->checkpoint, models->source->checkpoint,
                      check->path, check->max_tokens, context, arena, error))
        return false;
    const size_t tokens = text->corpus.tokens.count, longest = rq_min(context, tokens);
    if (check->skip >= longest - 1)
        return rq_fail_usage(error, "skipping %zu positions leaves none to score in %zu tokens",
                             check->skip, longest);

    const size_t layers = models->source->architecture.layers;
    if (!(report->model = rq_arena_alloc(&report->arena, 1, sizeof *report->model, error)))
        return false;
    *report->model = (rq_model_error){
        .device = check->backend->name,
        .text_tokens = tokens,
        .context = context,
        .skip = check->skip,
        .layers = rq_arena_alloc(&report->arena, layers, sizeof(rq_layer_error), error),
        .layer_count = layers,
    };
    rq_scored_positions scored;
    if (!report->model->layers || !open_pair(pair, models, longest, check->backend, error) ||
        !rq_run_passes(pair, &text->corpus, &scored, arena, error))
        return false;
    return rq_score(report, &scored, text, error) && rq_advise(report, error);
}

bool rq_verify_model(rq_report *report, const rq_checkpoint *model, const rq_checkpoint *source,
                     const rq_text_check *check, const rq_observer *observer, rq_error *error) {
    struct models models = {0};
    rq_pair pair = {report, .observer = observer};
    rq_text text = {0};
    rq_arena arena = {0};
    const bool ok = open_models(&models, report, model, source, check->context, error) &&
                    (!models.model || measure(&pair, &models, check, &text, &arena, error));
    close_pair(&pair);
    rq_model_close(models.model);
    rq_model_close(models.source);
    rq_tokenizer_close(text.tokenizer);
    rq_arena_free(&arena);
    return ok && (!report->model || !isnan(report->model->kl_mean.value) ||
                  rq_report_failure(report, (rq_failure){.check = "finite"}, error,
                                    "the logits hold NaN or infinity, in the model or in the "
                                    "source"));
}

bool rq_verify_max_kl(rq_report *report, double limit, rq_error *error) {
    rq_failure failure = {"max-kl", .measured = true, .value = NAN, .limit = limit};
    report->gates_kl = true;
    if (!report->model)
        return rq_report_failure(report, failure, error, "the KL could not be measured");
    /* The text may never reach the expert or the token that holds it. */
    if (rq_report_has_failed(report, "finite"))
        return rq_report_failure(report, failure, error,
                                 "NaN or infinity passes no limit on the KL");
    failure.value = report->model->kl_mean.value;
    return failure.value <= limit ||
           rq_report_failure(report, failure, error, "the mean KL is %.4g, above the limit of %g",
                             failure.value, limit);
}
