#include "verify/job.h"

#include <string.h>

#include "formats/adapter/source.h"
#include "runtime/coverage.h"
#include "runtime/soundness.h"
#include "verify/agreement.h"
#include "verify/command.h"
#include "verify/deployment.h"
#include "verify/evaluation.h"
#include "verify/integrity.h"
#include "verify/json.h"
#include "verify/kernels.h"
#include "verify/model.h"
#include "verify/model_card.h"
#include "verify/page/page.h"
#include "verify/settings/settings.h"
#include "verify/tensors.h"
#include "verify/verdict.h"

rq_options rq_verify_job_options(rq_verify_job *job) {
    job->min_sqnr = job->max_kl = job->min_cosine = NAN;
    return (rq_options){{
        {"source", "SRC", "compare each tensor, and all the settings, with this checkpoint's",
         .text = &job->source_path},
        {"lora", "ADAPTER", "merge this PEFT adapter into SRC; several are merged in turn",
         .texts = &job->adapters},
        {"text", "FILE",
         "compare predictions of this text, or JSONL; of several, the worst decides",
         .texts = &job->text_paths},
        {"max-tokens", "N", "take only each text's first N tokens", .count = &job->max_tokens,
         .min = 2},
        {"spread", NULL, "take those tokens in windows from all over the text",
         .flag = &job->spread},
        {"context", "N", "cut each text into windows of N tokens (default 512)",
         .count = &job->context, .min = 2},
        {"skip", "N", "do not score the first N positions of each window", .count = &job->skip},
        {"all-turns", NULL, "score a whole conversation, and not only the assistant's turns",
         .flag = &job->all_turns},
        {"int8-cache", NULL, "run the models, but not the source, with an 8-bit cache",
         .flag = &job->int8_cache},
        {"no-ranking", NULL, "save the time of ranking the tensors, and give no advice",
         .flag = &job->skip_ranking},
        {"kernels", NULL, "check the device's kernels against reference dequantization",
         .flag = &job->check_kernels},
        {"min-sqnr", "DB", "fail if a tensor's or an expert's signal-to-noise ratio is lower",
         .number = &job->min_sqnr, .min = -INFINITY},
        {"max-kl", "X", "fail if the mean KL divergence on a text is higher",
         .number = &job->max_kl},
        {"report", "X.html", "write the findings as a page", .text = &job->page_path},
        {"model-card", "X.md", "write a GGUF's card for the Hub, with the KL on each text",
         .text = &job->card_path},
        {"force", NULL, "let the model card replace a file", .flag = &job->force},
    }};
}

static bool check_usage(const rq_verify_job *job, rq_error *error) {
    const bool has_text = job->text_paths.count;
    if (!isnan(job->min_sqnr) && !job->source_path)
        return rq_fail_usage(error, "--min-sqnr needs --source");
    if (job->adapters.count && !job->source_path)
        return rq_fail_usage(error, "--lora needs --source");
    if (!isnan(job->max_kl) && !(job->source_path && has_text))
        return rq_fail_usage(error, "--max-kl needs --source and --text");
    if (!isnan(job->min_cosine) && !(job->source_path && has_text))
        return rq_fail_usage(error, "--min-cosine needs --source and --text");
    if (job->evaluator && job->evaluator->always && !has_text)
        return rq_fail_usage(error, "--device %s needs --text", job->evaluator->name);
    if (job->card_path && !(job->source_path && has_text))
        return rq_fail_usage(error, "--model-card needs --source and --text, to measure the KL");
    if (job->force && !job->card_path)
        return rq_fail_usage(error, "--force needs --model-card");
    if (has_text && !job->source_path)
        return rq_fail_usage(error, "--text needs --source");
    if (!has_text && (job->max_tokens || job->context || job->skip))
        return rq_fail_usage(error, "--max-tokens, --context and --skip need --text");
    if (job->spread && !job->max_tokens)
        return rq_fail_usage(error, "--spread needs --max-tokens");
    if (!has_text && (job->skip_ranking || job->all_turns))
        return rq_fail_usage(error, "--%s needs --text",
                             job->all_turns ? "all-turns" : "no-ranking");
    if (job->int8_cache && (!has_text || job->card_path))
        return rq_fail_usage(error, "--int8-cache needs --text, and has no place in a model card");
    if (strcmp(job->device, "cuda") == 0 && !has_text && !job->check_kernels)
        return rq_fail_usage(error, "--device cuda needs --text or --kernels");
    if (job->card_path && job->model_paths.count > 1)
        return rq_fail_usage(error, "--model-card describes one model, and %zu were given",
                             job->model_paths.count);
    for (size_t i = 0; i < job->text_paths.count; i++)
        if (!rq_exists(job->text_paths.names[i]))
            return rq_fail_errno(error, job->text_paths.names[i], "open");
    return true;
}

static bool list_candidates(rq_verify_job *job, rq_error *error) {
    const rq_names *paths = &job->model_paths;
    if (!(job->candidates = rq_arena_alloc(&job->arena, paths->count, sizeof(rq_candidate), error)))
        return false;
    for (; job->count < paths->count; job->count++)
        job->candidates[job->count] =
            (rq_candidate){paths->names[job->count], .report.team = job->team};
    return true;
}

static bool names_device(const rq_verify_job *job) {
    return strcmp(job->device, "auto") != 0;
}

static bool choose_backend(rq_verify_job *job, const rq_observer *observer, rq_error *error) {
    const bool has_text = job->text_paths.count;
    job->backend = has_text ? &rq_reference_backend : &rq_cpu_backend;
    if (!(job->check_kernels || (has_text && names_device(job))) || !rq_team_leads(job->team))
        return true;
    return (job->backend = rq_backend_choose(job->device, observer, error));
}

static bool open_source(rq_verify_job *job, const rq_observer *observer, rq_error *error) {
    if (!rq_require_intact(job->team, job->source_path, observer, error) ||
        !(job->source = rq_source_open(job->source_path, &job->adapters, error)))
        return false;
    rq_checkpoint_warn(job->source, observer);
    return true;
}

/* A team shares out these checks. */
static bool check_weights(rq_verify_job *job, rq_candidate *candidate, const rq_observer *observer,
                          rq_error *error) {
    rq_report *report = &candidate->report;
    if (!rq_verify_files(report, candidate->path, observer, error))
        return false;
    if (rq_first_damage(report))
        return true; /* damaged files are not parsed */
    if (!(candidate->checkpoint = rq_checkpoint_open(candidate->path, error)))
        return false;
    if (job->card_path && !rq_model_card_check_model(candidate, error))
        return false;
    rq_checkpoint_warn(candidate->checkpoint, observer);
    if (job->source_path && !job->source && !open_source(job, observer, error))
        return false;
    report->has_source = job->source;
    /* A conversion has refused any value that is not finite, and its hashes vouch for that. */
    return (!job->source && report->file_count) ||
           rq_verify_tensors(report, candidate->checkpoint, job->source, observer, error);
}

static bool check_settings(const rq_verify_job *job, rq_candidate *candidate, rq_error *error) {
    rq_report *report = &candidate->report;
    rq_error cause;
    if (!rq_check_model(candidate->checkpoint, &cause) &&
        !rq_report_failure(report, (rq_failure){.check = "config"}, error, "%s", cause.message))
        return false;
    return !job->source || rq_verify_settings(report, candidate->checkpoint, job->source, error);
}

static bool check_predictions(rq_verify_job *job, const rq_observer *observer, rq_error *error) {
    const rq_text_check check = {
        .paths = job->text_paths,
        .max_tokens = job->max_tokens ? job->max_tokens : SIZE_MAX,
        .skip = job->skip,
        .context = job->context,
        .backend = names_device(job) ? job->backend : NULL,
        .int8_cache = job->int8_cache,
        .ranks = !job->skip_ranking,
        .spreads = job->spread,
        .all_turns = job->all_turns,
        .needs_unseen = job->card_path,
    };
    if (!job->source)
        return true; /* every model is damaged */
    const rq_evaluator *evaluator = job->evaluator;
    if (evaluator &&
        (evaluator->always || (!names_device(job) && rq_needs_transformers(job->source))))
        return job->int8_cache
                   ? rq_fail_usage(error, "--int8-cache needs a model that requant runs itself")
                   : rq_evaluate(evaluator, job->candidates, job->count, job->source, &check,
                                 error);
    return rq_verify_predictions(job->candidates, job->count, job->source, &check, observer,
                                 error) ||
           rq_fail_naming_transformers(job->source, "verify MODEL --source SRC --text FILE", error);
}

static bool check_limits(const rq_verify_job *job, rq_candidate *candidate,
                         const rq_observer *observer, rq_error *error) {
    rq_report *report = &candidate->report;
    if (job->source && !report->evaluator && rq_rounds_activations(candidate->checkpoint) &&
        !report->is_as_deployed &&
        !rq_report_gap(report, error,
                       "the rounding of activations that quantization_config asks for"))
        return false;
    if (!isnan(job->max_kl) && !rq_verify_max_kl(report, job->max_kl, error))
        return false;
    if (!isnan(job->min_cosine) && !rq_verify_min_cosine(report, job->min_cosine, error))
        return false;
    if (!isnan(job->min_sqnr) && !rq_verify_min_sqnr(report, job->min_sqnr, error))
        return false;
    return !job->check_kernels ||
           rq_verify_kernels(report, candidate->checkpoint, job->backend, observer, error);
}

static bool run_checks(rq_verify_job *job, const rq_observer *observer, rq_error *error) {
    rq_candidate *const end = job->candidates + job->count;
    for (rq_candidate *candidate = job->candidates; candidate < end; candidate++)
        if (!check_weights(job, candidate, observer, error))
            return false;
    if (!rq_team_leads(job->team))
        return true;

    for (rq_candidate *candidate = job->candidates; candidate < end; candidate++)
        if (candidate->checkpoint && !check_settings(job, candidate, error))
            return false;
    if (job->text_paths.count && !check_predictions(job, observer, error))
        return false;
    for (rq_candidate *candidate = job->candidates; candidate < end; candidate++)
        if (candidate->checkpoint && !check_limits(job, candidate, observer, error))
            return false;
    return true;
}

static bool write_card(const rq_verify_job *job, const rq_observer *observer, rq_error *error) {
    if (!job->candidates->report.failure_count)
        return rq_write_model_card(job->card_path, job->force, job->candidates, job->source, error);
    rq_warn(observer, "%s is not written, since a check failed", job->card_path);
    return true;
}

static void add_candidate(const rq_verify_job *job, const rq_candidate *candidate,
                          rq_json_builder *json, cJSON *item) {
    rq_report_to_json(json, item, candidate, job->source);
    const char *evaluator = job->check_kernels ? NULL : candidate->report.evaluator;
    rq_json_add_string(json, item, "device", evaluator ? evaluator : job->backend->name);
}

static void add_candidates(const rq_verify_job *job, rq_json_builder *json) {
    bool all_good = true;
    for (size_t i = 0; i < job->count; i++)
        all_good &= job->candidates[i].report.verdict.is_good;
    rq_json_add_bool(json, json->root, "ok", all_good);
    rq_selection_to_json(json, json->root, &job->selection);
    cJSON *models = rq_json_add_array(json, json->root, "models");
    for (size_t i = 0; i < job->count; i++)
        add_candidate(job, &job->candidates[i], json, rq_json_add_object(json, models, NULL));
}

static void add_names(rq_json_builder *json, const char *key, const rq_names *names) {
    cJSON *list = rq_json_add_array(json, json->root, key);
    for (size_t i = 0; i < names->count; i++)
        rq_json_add_string(json, list, NULL, names->names[i]);
}

static bool write_page(const rq_verify_job *job, rq_error *error) {
    rq_json_builder json = rq_json_begin();
    add_candidates(job, &json);
    add_names(&json, "paths", &job->model_paths);
    add_names(&json, "texts", &job->text_paths);
    rq_json_add_string(&json, json.root, "version", rq_version());
    rq_command_to_json(&json, rq_json_add_array(&json, json.root, "command"), job);
    return rq_write_page(&job->page, &json, error);
}

bool rq_verify_job_run(rq_verify_job *job, const rq_observer *observer, rq_error *error) {
    const bool writes_page = job->page_path && rq_team_leads(job->team);
    const bool writes_card = job->card_path && rq_team_leads(job->team);
    rq_output *page = &job->page;
    bool ok = check_usage(job, error) && list_candidates(job, error);
    ok = ok && (!writes_card || rq_model_card_check_path(job->card_path, job->force, error));
    ok = ok && (!writes_page || rq_output_create(page, job->page_path, rq_is_report_page, error));
    ok = ok && choose_backend(job, observer, error) && run_checks(job, observer, error);
    for (size_t i = 0; ok && i < job->count; i++) {
        rq_candidate *candidate = &job->candidates[i];
        ok = rq_reach_verdict(&candidate->report, candidate->checkpoint, job->backend->name, error);
        rq_report_sort(&candidate->report);
    }
    ok = ok &&
         rq_select(&job->selection, job->candidates, job->count, job->max_kl, &job->arena, error);
    ok = ok && (!writes_page || write_page(job, error));
    ok = ok && (!writes_card || write_card(job, observer, error));
    return rq_output_end(page, ok, error);
}

void rq_verify_job_to_json(const rq_verify_job *job, rq_json_builder *json) {
    if (job->count == 1)
        add_candidate(job, job->candidates, json, json->root);
    else
        add_candidates(job, json);
}

bool rq_verify_job_judge(const rq_verify_job *job, rq_error *error) {
    const rq_candidate *first = NULL;
    size_t failures = 0;
    for (size_t i = 0; i < job->count; i++) {
        failures += job->candidates[i].report.failure_count;
        if (failures && !first)
            first = &job->candidates[i];
    }
    if (!first || !rq_team_leads(job->team))
        return true;
    const bool several = job->count > 1;
    rq_error_set(error, RQ_CHECK_FAILED, "%zu failed check%s: %s%s%s%s", failures,
                 failures > 1 ? "s" : "", several ? first->path : "", several ? ": " : "",
                 first->report.failures[0].message, failures > 1 ? "; and more" : "");
    return false;
}

void rq_verify_job_end(rq_verify_job *job) {
    for (size_t i = 0; i < job->count; i++) {
        rq_checkpoint_close(job->candidates[i].checkpoint);
        rq_arena_free(&job->candidates[i].report.arena);
    }
    rq_checkpoint_close(job->source);
    rq_arena_free(&job->arena);
}
