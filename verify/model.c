#include "verify/model.h"

#include "verify/advice.h"
#include "verify/deployment.h"
#include "verify/passes.h"
#include "verify/precision.h"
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

/* How a model is run. Those with the same setup share one pass of the source. */
struct setup {
    size_t context; /* 0 for a model that is not run */
    const rq_checkpoint *tokenizer_owner;
    bool allows_bf16;
};

/* Leaves the setup zeroed where a failure takes the place of the measurement. */
static bool choose_setup(struct setup *setup, rq_candidate *candidate, const rq_checkpoint *source,
                         const rq_text_check *check, rq_error *error) {
    const rq_failure failure = {.check = "architecture"};
    rq_report *report = &candidate->report;
    rq_error cause;
    rq_model *original = rq_model_open(source, check->context, &cause);
    rq_model *model =
        original ? rq_model_open(candidate->checkpoint, check->context, &cause) : NULL;
    bool ok = true;
    if (model && have_same_layers(model, original)) {
        const size_t limit = rq_min(original->context, model->context);
        setup->context = check->context ? check->context : rq_min(DEFAULT_CONTEXT, limit);
        setup->tokenizer_owner = rq_tokenizer_owner(candidate->checkpoint, source);
        setup->allows_bf16 = !check->backend && rq_bf16_backend() &&
                             !rq_can_deploy(candidate->checkpoint) &&
                             rq_errors_dwarf_bf16(report, model);
    } else if (model) {
        ok = rq_report_failure(report, failure, error,
                               "%s has other layers or sizes than %s, so they were not run",
                               candidate->checkpoint->path, source->path);
    } else if (report->failure_count && cause.status != RQ_BAD_USAGE) {
        /* An error would hide the failures that name each tensor at fault. */
        ok = rq_report_failure(report, failure, error, "%s", cause.message);
    } else {
        *error = cause;
        ok = false;
    }
    rq_model_close(model);
    rq_model_close(original);
    return ok;
}

/* One pass of the source, and the models that go with it. */
struct run {
    const rq_checkpoint *source;
    const rq_text_check *check;
    struct setup setup;
    rq_candidate **members;
    size_t member_count;

    rq_arena arena;
    rq_text_reader reader;
    rq_corpus *corpora;
    size_t longest_window;
    const rq_backend *host; /* runs whatever --device does not */
    rq_lanes lanes;
};

static bool read_texts(struct run *run, rq_error *error) {
    const rq_text_check *check = run->check;
    run->reader = (rq_text_reader){run->setup.tokenizer_owner, .max_tokens = check->max_tokens,
                                   .window = run->setup.context, .marks_prompts = !check->all_turns,
                                   .spreads = check->spreads};
    if (!rq_text_reader_open(&run->reader, error))
        return rq_fail_in(error, "a text needs a tokenizer, in the source or in the model");
    if (!(run->corpora = rq_arena_alloc(&run->arena, check->paths.count, sizeof(rq_corpus), error)))
        return false;
    for (size_t i = 0; i < check->paths.count; i++) {
        const char *path = check->paths.names[i];
        if (!rq_read_text(&run->reader, path, &run->corpora[i], &run->arena, error))
            return false;
        const size_t window = rq_min(run->setup.context, run->corpora[i].tokens.count);
        if (check->skip >= window - 1)
            return rq_fail_usage(error,
                                 "%s: skipping %zu positions leaves none to score in %zu tokens",
                                 path, check->skip, window);
        run->longest_window = rq_max(run->longest_window, window);
        const size_t scored = rq_count_scored(&run->corpora[i], check->skip);
        if (!scored)
            return rq_fail_usage(error,
                                 "%s: no turn of the assistant is left to score in %zu tokens; "
                                 "take more, or give --all-turns",
                                 path, run->corpora[i].tokens.count);
        if (scored < RQ_POSITIONS_FOR_BF16)
            run->host = &rq_reference_backend;
    }
    return true;
}

static rq_streamer *open_on(const rq_backend *backend, const struct run *run,
                            const rq_checkpoint *checkpoint, rq_error *error) {
    return rq_streamer_open(checkpoint, run->longest_window, backend, run->lanes.observer, error);
}

static bool add_lane(struct run *run, const rq_checkpoint *checkpoint, rq_report *report,
                     const rq_backend *backend, rq_error *error) {
    rq_lane *lane = &run->lanes.all[run->lanes.count++];
    lane->report = report;
    const bool int8_cache = report && run->check->int8_cache;
    lane->measured = (int8_cache ? rq_streamer_open_with_int8_cache : rq_streamer_open)(
        checkpoint, run->longest_window, backend, run->lanes.observer, error);
    if (!lane->measured)
        return false;
    if (backend == rq_bf16_backend() &&
        !(lane->in_f32 = open_on(&rq_reference_backend, run, checkpoint, error)))
        return false;
    if (!run->check->ranks)
        return true;
    lane->probed = backend == run->host && !int8_cache ? lane->measured
                                                       : open_on(run->host, run, checkpoint, error);
    return lane->probed;
}

/* Only the reference rounds as another engine does. The source is always taken without that. */
static bool is_deployed(const rq_lane *lane) {
    const rq_model *model = lane->measured->model;
    return model->backend == &rq_reference_backend && rq_can_deploy(model->checkpoint);
}

static bool deploy(const rq_lane *lane, rq_error *error) {
    return !is_deployed(lane) || rq_deploy(lane->measured, lane->report, error);
}

/* The CPU back end would round the activations of a quantized source, so it runs only the models.
 */
static bool open_lanes(struct run *run, rq_error *error) {
    const rq_backend *host = run->host;
    const rq_backend *backend = run->check->backend ? run->check->backend : host;
    run->lanes.all = rq_arena_alloc(&run->arena, 1 + run->member_count, sizeof(rq_lane), error);
    bool ok = run->lanes.all &&
              add_lane(run, run->source, NULL, backend == &rq_cpu_backend ? host : backend, error);
    for (size_t i = 0; ok && i < run->member_count; i++)
        ok = add_lane(run, run->members[i]->checkpoint, &run->members[i]->report, backend, error) &&
             deploy(&run->lanes.all[1 + i], error);
    return ok;
}

static bool begin_findings(const struct run *run, const rq_lane *lane, rq_error *error) {
    const rq_text_check *check = run->check;
    const size_t layers = rq_streamer_architecture(lane->measured)->layers;
    const rq_backend *backend = check->backend ? check->backend : &rq_reference_backend;
    const char *precision = run->host == &rq_reference_backend ? "f32" : "bf16";
    rq_report *report = lane->report;
    rq_arena *arena = &report->arena;
    if (!(report->texts = rq_arena_alloc(arena, check->paths.count, sizeof *report->texts, error)))
        return false;
    for (size_t i = 0; i < check->paths.count; i++) {
        rq_model_error *found = &report->texts[report->text_count++];
        *found = (rq_model_error){
            .path = check->paths.names[i],
            .device = backend->name,
            .precision = backend == &rq_reference_backend ? precision : NULL,
            .rounds_activations = is_deployed(lane),
            .int8_cache = check->int8_cache,
            .text_tokens = run->corpora[i].tokens.count,
            .context = run->setup.context,
            .skip = check->skip,
            .replies_only = run->corpora[i].is_prompt,
            .layers = rq_arena_alloc(arena, layers, sizeof(rq_layer_error), error),
            .layer_count = layers,
            .effects = rq_arena_alloc(arena, report->tensor_count, sizeof(rq_tensor_effect), error),
        };
        if (!found->layers || !found->effects)
            return false;
        for (size_t j = 0; j < report->tensor_count; j++)
            found->effects[j].tensor = report->tensors[j].tensor;
    }
    return true;
}

static bool conclude(const struct run *run, size_t lane, const rq_scored_text *texts,
                     rq_error *error) {
    rq_report *report = run->lanes.all[lane].report;
    report->model = report->texts;
    for (size_t i = 0; i < report->text_count; i++) {
        rq_model_error *found = &report->texts[i];
        if (!rq_score(found, &texts[i], lane, run->reader.tokenizer, &report->arena, error))
            return false;
        if (rq_largest_first(found->kl_mean.value, report->model->kl_mean.value) < 0)
            report->model = found;
    }
    if (isnan(report->model->kl_mean.value))
        return rq_report_failure(report, (rq_failure){.check = "finite"}, error,
                                 "the logits hold NaN or infinity, in the model or in the source");
    return !run->check->ranks || rq_advise(report, run->members[lane - 1]->checkpoint, error);
}

static bool check_unseen(const struct run *run, rq_candidate *model, rq_error *error) {
    const rq_names *paths = &run->check->paths;
    for (size_t i = 0; i < paths->count; i++)
        if (!rq_verify_unseen(model, paths->names[i], &run->corpora[i].tokens,
                              run->check->needs_unseen, error))
            return false;
    return true;
}

static bool measure(struct run *run, rq_error *error) {
    const rq_names *paths = &run->check->paths;
    rq_scored_text *texts = rq_arena_alloc(&run->arena, paths->count, sizeof *texts, error);
    bool ok = texts && read_texts(run, error) && open_lanes(run, error);
    for (size_t i = 0; ok && i < run->member_count; i++)
        ok = check_unseen(run, run->members[i], error) &&
             rq_verify_tokens(run->members[i], &run->reader, paths, run->corpora, error) &&
             begin_findings(run, &run->lanes.all[1 + i], error);
    for (size_t i = 0; ok && i < paths->count; i++)
        texts[i] = (rq_scored_text){run->corpora[i], .skip = run->check->skip};
    ok = ok && rq_run_passes(&run->lanes, texts, paths->count, &run->arena, error);
    for (size_t lane = 1; ok && lane < run->lanes.count; lane++)
        ok = conclude(run, lane, texts, error);
    return ok;
}

static void end_run(struct run *run) {
    for (size_t i = 0; i < run->lanes.count; i++) {
        const rq_lane *lane = &run->lanes.all[i];
        if (lane->probed != lane->measured)
            rq_streamer_close(lane->probed);
        rq_streamer_close(lane->measured);
        rq_streamer_close(lane->in_f32);
    }
    rq_tokenizer_close(run->reader.tokenizer);
    rq_arena_free(&run->arena);
}

/* Moves the models that have the run's setup into it, and clears their setups. */
static void take_members(struct run *run, rq_candidate *candidates, struct setup *setups,
                         size_t count) {
    for (size_t i = 0; i < count; i++)
        if (setups[i].context == run->setup.context &&
            setups[i].tokenizer_owner == run->setup.tokenizer_owner &&
            setups[i].allows_bf16 == run->setup.allows_bf16) {
            run->members[run->member_count++] = &candidates[i];
            setups[i] = (struct setup){0};
        }
}

bool rq_verify_predictions(rq_candidate *candidates, size_t count, const rq_checkpoint *source,
                           const rq_text_check *check, const rq_observer *observer,
                           rq_error *error) {
    rq_arena arena = {0};
    struct setup *setups = rq_arena_alloc(&arena, count, sizeof *setups, error);
    rq_candidate **members = rq_arena_alloc(&arena, count, sizeof(rq_candidate *), error);
    bool ok = setups && members;
    for (size_t i = 0; ok && i < count; i++)
        ok = !candidates[i].checkpoint ||
             choose_setup(&setups[i], &candidates[i], source, check, error);
    for (size_t i = 0; ok && i < count; i++) {
        if (!setups[i].context)
            continue;
        struct run run = {source, check, setups[i], members, .lanes.observer = observer};
        run.host = run.setup.allows_bf16 ? rq_bf16_backend() : &rq_reference_backend;
        take_members(&run, candidates, setups, count);
        ok = measure(&run, error);
        end_run(&run);
    }
    rq_arena_free(&arena);
    return ok;
}

bool rq_verify_max_kl(rq_report *report, double limit, rq_error *error) {
    rq_failure failure = {"max-kl", .measured = true, .value = NAN, .limit = limit};
    report->gates_kl = true;
    if (!report->model)
        return rq_report_failure(report, failure, error, "the KL could not be measured");
    if (report->model->embeddings)
        return rq_report_failure(
            report, failure, error,
            "this model predicts no tokens, so it has no KL; use --min-cosine");
    /* The text may never reach the expert or the token that holds it. */
    if (rq_report_has_failed(report, "finite"))
        return rq_report_failure(report, failure, error,
                                 "NaN or infinity passes no limit on the KL");
    const bool several = report->text_count > 1;
    failure.value = report->model->kl_mean.value;
    return failure.value <= limit ||
           rq_report_failure(
               report, failure, error, "the mean KL%s%s is %.4g, above the limit of %g",
               several ? " on " : "", several ? report->model->path : "", failure.value, limit);
}
