#include "verify/job.h"

#include <string.h>

#include "formats/adapter/source.h"
#include "runtime/soundness.h"
#include "verify/integrity.h"
#include "verify/json.h"
#include "verify/kernels.h"
#include "verify/model.h"
#include "verify/page/page.h"
#include "verify/settings/settings.h"
#include "verify/tensors.h"
#include "verify/verdict.h"

rq_options rq_verify_job_options(rq_verify_job *job) {
    job->min_sqnr = job->max_kl = NAN;
    return (rq_options){{
        {"source", "SRC", "compare each tensor, and all the settings, with this checkpoint's",
         .text = &job->source_path},
        {"lora", "ADAPTER", "merge this PEFT adapter into SRC; several are merged in turn",
         .texts = &job->adapters},
        {"text", "FILE",
         "compare predictions of this text, or JSONL, in floats unless --device names a back end",
         .text = &job->text_path},
        {"max-tokens", "N", "take only the text's first N tokens", .count = &job->max_tokens,
         .min = 2},
        {"context", "N", "cut the text into windows of N tokens (default 512)",
         .count = &job->context, .min = 2},
        {"skip", "N", "do not score the first N positions of each window", .count = &job->skip},
        {"kernels", NULL, "check the device's kernels against reference dequantization",
         .flag = &job->check_kernels},
        {"min-sqnr", "DB", "fail if a tensor's or an expert's signal-to-noise ratio is lower",
         .number = &job->min_sqnr, .min = -INFINITY},
        {"max-kl", "X", "fail if the mean KL divergence on the text is higher",
         .number = &job->max_kl},
        {"report", "X.html", "write the findings as a page", .text = &job->page_path},
    }};
}

static bool check_usage(const rq_verify_job *job, rq_error *error) {
    if (!isnan(job->min_sqnr) && !job->source_path)
        return rq_fail_usage(error, "--min-sqnr needs --source");
    if (job->adapters.count && !job->source_path)
        return rq_fail_usage(error, "--lora needs --source");
    if (!isnan(job->max_kl) && !(job->source_path && job->text_path))
        return rq_fail_usage(error, "--max-kl needs --source and --text");
    if (job->text_path && !job->source_path)
        return rq_fail_usage(error, "--text needs --source");
    if (!job->text_path && (job->max_tokens || job->context || job->skip))
        return rq_fail_usage(error, "--max-tokens, --context and --skip need --text");
    if (strcmp(job->device, "cuda") == 0 && !job->text_path && !job->check_kernels)
        return rq_fail_usage(error, "--device cuda needs --text or --kernels");
    return !job->text_path || rq_exists(job->text_path) ||
           rq_fail_errno(error, job->text_path, "open");
}

static bool check_soundness(rq_report *report, const rq_checkpoint *model, rq_error *error) {
    rq_error cause;
    return rq_check_model(model, &cause) ||
           rq_report_failure(report, (rq_failure){.check = "config"}, error, "%s", cause.message);
}

static bool choose_backend(rq_verify_job *job, const rq_observer *observer, rq_error *error) {
    const bool in_floats = strcmp(job->device, "auto") == 0;
    job->backend = job->text_path ? &rq_reference_backend : &rq_cpu_backend;
    if (!(job->check_kernels || (job->text_path && !in_floats)) || !rq_team_leads(job->report.team))
        return true;
    return (job->backend = rq_backend_choose(job->device, observer, error));
}

static bool open_source(rq_verify_job *job, const rq_observer *observer, rq_error *error) {
    if (!rq_require_intact(job->report.team, job->source_path, observer, error) ||
        !(job->source = rq_source_open(job->source_path, &job->adapters, error)))
        return false;
    rq_checkpoint_warn(job->source, observer);
    job->report.has_source = true;
    return true;
}

/* A team shares out these checks. */
static bool check_weights(rq_verify_job *job, const rq_observer *observer, rq_error *error) {
    rq_report *report = &job->report;
    if (!(job->model = rq_checkpoint_open(job->model_path, error)))
        return false;
    rq_checkpoint_warn(job->model, observer);
    if (job->source_path && !open_source(job, observer, error))
        return false;
    /* A conversion has refused any value that is not finite, and its hashes vouch for that. */
    return (!job->source && report->file_count) ||
           rq_verify_tensors(report, job->model, job->source, observer, error);
}

static bool check_predictions(rq_verify_job *job, const rq_observer *observer, rq_error *error) {
    const bool in_floats = strcmp(job->device, "auto") == 0;
    const rq_text_check text = {job->text_path, job->max_tokens ? job->max_tokens : SIZE_MAX,
                                job->skip, job->context,
                                in_floats ? &rq_reference_backend : job->backend};
    return rq_verify_model(&job->report, job->model, job->source, &text, observer, error) &&
           (isnan(job->max_kl) || rq_verify_max_kl(&job->report, job->max_kl, error));
}

static bool run_checks(rq_verify_job *job, const rq_observer *observer, rq_error *error) {
    rq_report *report = &job->report;
    if (!choose_backend(job, observer, error) ||
        !rq_verify_files(report, job->model_path, observer, error))
        return false;
    if (report->failure_count)
        return true; /* damaged files are not parsed */
    if (!check_weights(job, observer, error))
        return false;
    if (!rq_team_leads(report->team))
        return true;

    if (!check_soundness(report, job->model, error))
        return false;
    if (job->source && !rq_verify_settings(report, job->model, job->source, error))
        return false;
    if (job->text_path && !check_predictions(job, observer, error))
        return false;
    if (!isnan(job->min_sqnr) && !rq_verify_min_sqnr(report, job->min_sqnr, error))
        return false;
    return !job->check_kernels ||
           rq_verify_kernels(report, job->model, job->backend, observer, error);
}

bool rq_verify_job_run(rq_verify_job *job, const rq_observer *observer, rq_error *error) {
    const bool writes_page = job->page_path && rq_team_leads(job->report.team);
    rq_output *page = &job->page;
    bool ok = check_usage(job, error) &&
              (!writes_page || rq_output_create(page, job->page_path, rq_is_report_page, error)) &&
              run_checks(job, observer, error) &&
              rq_reach_verdict(&job->report, job->model, job->backend->name, error);
    rq_report_sort(&job->report);
    ok = ok && (!writes_page || rq_write_page(page, &job->report, job->model, job->source, error));
    return rq_output_end(page, ok, error);
}

void rq_verify_job_to_json(const rq_verify_job *job, rq_json_builder *json) {
    rq_report_to_json(json, &job->report, job->model, job->source);
    rq_json_add_string(json, json->root, "device", job->backend->name);
}

bool rq_verify_job_judge(const rq_verify_job *job, rq_error *error) {
    const size_t failures = job->report.failure_count;
    if (!failures || !rq_team_leads(job->report.team))
        return true;
    rq_error_set(error, RQ_CHECK_FAILED, "%zu failed check%s: %s%s", failures,
                 failures > 1 ? "s" : "", job->report.failures[0].message,
                 failures > 1 ? "; and more" : "");
    return false;
}

void rq_verify_job_end(rq_verify_job *job) {
    rq_checkpoint_close(job->model);
    rq_checkpoint_close(job->source);
    rq_arena_free(&job->report.arena);
}
