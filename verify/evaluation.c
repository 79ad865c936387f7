#include "verify/evaluation.h"

#include "verify/agreement.h"
#include "verify/scores.h"
#include "verify/tokens.h"

struct rq_findings {
    const rq_evaluator *evaluator;
    const rq_text_check *check;
    rq_candidate **members;
    size_t count;
};

static rq_candidate *member_of(const rq_evaluation *evaluation, size_t model, rq_error *error) {
    const struct rq_findings *findings = evaluation->findings;
    if (model < findings->count && findings->members[model]->report.texts)
        return findings->members[model];
    rq_error_set(error, RQ_BAD_USAGE, "model %zu is not being evaluated", model);
    return NULL;
}

static bool add_gaps(rq_report *report, const char *const *phrases, rq_error *error) {
    for (; phrases && *phrases; phrases++)
        if (!rq_names_contain(&report->verdict.not_measured, *phrases) &&
            !rq_report_gap(report, error, "%s", *phrases))
            return false;
    return true;
}

static const char *spell(const void *state, const int32_t *ids, size_t count, rq_arena *arena,
                         rq_error *error) {
    const rq_evaluator *evaluator = state;
    const char *text = evaluator->spell(evaluator->context, ids, count);
    if (!text)
        rq_error_set(error, RQ_BAD_INPUT, "%s could not spell a token", evaluator->name);
    return text ? rq_arena_strdup(arena, text, error) : NULL;
}

static bool score_predictions(const struct rq_findings *findings, rq_candidate *candidate,
                              rq_model_error *found, const rq_measurements *given,
                              rq_error *error) {
    for (size_t i = 0; i < given->count; i++)
        if (given->indices[i] >= given->token_count - 1)
            return rq_fail_usage(error, "%s: no token follows position %zu", found->path,
                                 given->indices[i]);
    /* Scoring only reads these. */
    rq_prediction *lanes[] = {(rq_prediction *)given->source, (rq_prediction *)given->model};
    const rq_scored_text text = {
        {{(int32_t *)given->tokens, given->token_count}, .window = given->context},
        .count = given->count,
        .indices = (size_t *)given->indices,
        .predictions = lanes,
    };
    return rq_verify_unseen(candidate, found->path, &text.corpus.tokens,
                            findings->check->needs_unseen, error) &&
           rq_score_spelt(found, &text, 1, (rq_speller){spell, findings->evaluator},
                          &candidate->report.arena, error);
}

static bool is_complete(const rq_measurements *given) {
    return given->count && given->context && given->token_count &&
           (given->model
                ? given->source && given->indices && given->tokens
                : given->token_cosines && given->embedding_cosines && given->embedding_count);
}

bool rq_evaluation_submit(const rq_evaluation *evaluation, size_t model, size_t text,
                          const rq_measurements *given, rq_error *error) {
    const struct rq_findings *findings = evaluation->findings;
    rq_candidate *candidate = member_of(evaluation, model, error);
    if (!candidate)
        return false;
    rq_report *report = &candidate->report;
    if (text != report->text_count || text >= findings->check->paths.count || !is_complete(given))
        return rq_fail_usage(error, "%s: the measurements of text %zu are out of turn or empty",
                             candidate->path, text);
    if (!given->model && findings->check->needs_unseen)
        return rq_fail_usage(error, "--model-card needs a KL, and %s predicts no tokens",
                             candidate->path);
    rq_arena *arena = &report->arena;
    rq_model_error *found = &report->texts[report->text_count++];
    *found = (rq_model_error){
        .path = findings->check->paths.names[text],
        .device = findings->evaluator->name,
        .precision = "f32",
        .text_tokens = given->token_count,
        .context = given->context,
        .skip = findings->check->skip,
        .replies_only = given->replies_only,
        .layers = rq_arena_alloc(arena, given->layer_count, sizeof(rq_layer_error), error),
        .layer_count = given->layer_count,
        .effects = rq_arena_alloc(arena, report->tensor_count, sizeof(rq_tensor_effect), error),
    };
    if (!found->layers || !found->effects || !add_gaps(report, given->not_measured, error))
        return false;
    for (size_t i = 0; i < given->layer_count; i++)
        found->layers[i].drift = given->drift[i];
    if (given->model)
        return score_predictions(findings, candidate, found, given, error);
    rq_score_agreement(found, given);
    return true;
}

bool rq_evaluation_refuse(const rq_evaluation *evaluation, size_t model, const char *message,
                          rq_error *error) {
    rq_candidate *candidate = member_of(evaluation, model, error);
    if (!candidate)
        return false;
    rq_report *report = &candidate->report;
    report->texts = NULL;
    report->text_count = 0;
    /* An error would hide the failures that name each tensor at fault. */
    if (!report->failure_count)
        return rq_fail(error, "%s", message);
    return rq_report_failure(report, (rq_failure){.check = "architecture"}, error, "%s", message);
}

static double loss_of(const rq_model_error *found) {
    return rq_has_agreement(found) ? -rq_deciding_cosine(found) : found->kl_mean.value;
}

static bool conclude(const struct rq_findings *findings, rq_candidate *candidate, rq_error *error) {
    rq_report *report = &candidate->report;
    if (!report->texts)
        return true;
    if (report->text_count < findings->check->paths.count)
        return rq_fail(error, "%s: %s did not measure every text", candidate->path,
                       findings->evaluator->name);
    report->evaluator = findings->evaluator->name;
    report->model = report->texts;
    for (size_t i = 1; i < report->text_count; i++)
        if (rq_largest_first(loss_of(&report->texts[i]), loss_of(report->model)) < 0)
            report->model = &report->texts[i];
    return !isnan(loss_of(report->model)) ||
           rq_report_failure(report, (rq_failure){.check = "finite"}, error,
                             "the outputs hold NaN or infinity, in the model or in the source");
}

static bool run(struct rq_findings *findings, const rq_checkpoint *source, rq_arena *arena,
                rq_error *error) {
    const rq_text_check *check = findings->check;
    const rq_checkpoint **models =
        rq_arena_alloc(arena, findings->count, sizeof(rq_checkpoint *), error);
    if (!models)
        return false;
    for (size_t i = 0; i < findings->count; i++) {
        rq_report *report = &findings->members[i]->report;
        models[i] = findings->members[i]->checkpoint;
        report->texts =
            rq_arena_alloc(&report->arena, check->paths.count, sizeof *report->texts, error);
        if (!report->texts)
            return false;
    }
    const rq_evaluation evaluation = {
        .source = source,
        .models = models,
        .model_count = findings->count,
        .texts = check->paths.names,
        .text_count = check->paths.count,
        .max_tokens = check->max_tokens,
        .context = check->context,
        .skip = check->skip,
        .all_turns = check->all_turns,
        .findings = findings,
    };
    const rq_evaluator *evaluator = findings->evaluator;
    rq_error_set(error, RQ_BAD_INPUT, "%s failed", evaluator->name);
    return evaluator->run(evaluator->context, &evaluation, error);
}

bool rq_evaluate(const rq_evaluator *evaluator, rq_candidate *candidates, size_t count,
                 const rq_checkpoint *source, const rq_text_check *check, rq_error *error) {
    if (check->spreads)
        return rq_fail_usage(error, "--spread is not for a run in %s", evaluator->name);
    rq_arena arena = {0};
    struct rq_findings findings = {
        evaluator, check, .members = rq_arena_alloc(&arena, count, sizeof(rq_candidate *), error)};
    bool ok = findings.members;
    for (size_t i = 0; ok && i < count; i++)
        if (candidates[i].checkpoint)
            findings.members[findings.count++] = &candidates[i];
    ok = ok && run(&findings, source, &arena, error);
    for (size_t i = 0; ok && i < findings.count; i++)
        ok = conclude(&findings, findings.members[i], error);
    rq_arena_free(&arena);
    return ok;
}
