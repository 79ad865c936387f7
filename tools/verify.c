/* requant-verify: is a model intact, how far is it from its source, and do the kernels agree? */
#include <string.h>

#include "tools/cli.h"
#include "tools/verify_summary.h"
#include "verify/integrity.h"
#include "verify/json.h"
#include "verify/kernels.h"
#include "verify/model.h"
#include "verify/page/page.h"
#include "verify/tensors.h"

static const char *source_path, *text_path, *page_path;
static uint64_t max_tokens, context, skip;
static double min_sqnr = NAN, max_kl = NAN;
static bool check_kernels;

static const cli_option options[] = {
    {"source", "SRC", "measure each tensor's error against this checkpoint", .text = &source_path},
    {"text", "FILE", "compare predictions of this text, in floats unless --device names a back end",
     .text = &text_path},
    {"max-tokens", "N", "take only the text's first N tokens", .count = &max_tokens, .min = 2},
    {"context", "N", "cut the text into windows of N tokens (default 512)", .count = &context,
     .min = 2},
    {"skip", "N", "do not score the first N positions of each window", .count = &skip},
    {"kernels", NULL, "check the device's kernels against reference dequantization",
     .flag = &check_kernels},
    {"min-sqnr", "DB", "fail if a tensor's or an expert's signal-to-noise ratio is lower",
     .number = &min_sqnr, .min = -INFINITY},
    {"max-kl", "X", "fail if the mean KL divergence on the text is higher", .number = &max_kl},
    {"report", "X.html", "write the findings as a page", .text = &page_path},
    {0},
};

struct findings {
    rq_report report;
    rq_checkpoint *model, *source;
    const rq_backend *backend;
};

static bool check_usage(rq_error *error) {
    if (!isnan(min_sqnr) && !source_path)
        return rq_fail_usage(error, "--min-sqnr needs --source");
    if (!isnan(max_kl) && !(source_path && text_path))
        return rq_fail_usage(error, "--max-kl needs --source and --text");
    if (text_path && !source_path)
        return rq_fail_usage(error, "--text needs --source");
    if (!text_path && (max_tokens || context || skip))
        return rq_fail_usage(error, "--max-tokens, --context and --skip need --text");
    return !text_path || rq_exists(text_path) || rq_fail_errno(error, text_path, "open");
}

static bool run_checks(cli *tool, struct findings *found, rq_error *error) {
    rq_report *report = &found->report;
    const rq_observer *observer = &tool->observer;
    const bool in_floats = strcmp(tool->device, "auto") == 0;
    if (text_path)
        found->backend = &rq_reference_backend;
    if ((check_kernels || (text_path && !in_floats)) && rq_team_leads(report->team) &&
        !(found->backend = cli_backend(tool, error)))
        return false;
    if (!rq_verify_files(report, tool->operands[0], observer, error))
        return false;
    if (report->failure_count)
        return true; /* damaged files are not parsed */
    if (!(found->model = rq_checkpoint_open(tool->operands[0], error)))
        return false;
    if (source_path && !(rq_team_require_intact(report->team, source_path, observer, error) &&
                         (found->source = rq_checkpoint_open(source_path, error))))
        return false;
    if ((found->source || !report->file_count) &&
        !rq_verify_tensors(report, found->model, found->source, observer, error))
        return false;
    if (!rq_team_leads(report->team))
        return true;
    const rq_text_check text = {text_path, max_tokens ? max_tokens : SIZE_MAX, skip, context,
                                in_floats ? &rq_reference_backend : found->backend};
    return (!text_path ||
            rq_verify_model(report, found->model, found->source, &text, observer, error)) &&
           (isnan(max_kl) || rq_verify_max_kl(report, max_kl, error)) &&
           (isnan(min_sqnr) || rq_verify_min_sqnr(report, min_sqnr, error)) &&
           (!check_kernels ||
            rq_verify_kernels(report, found->model, found->backend, observer, error));
}

static bool verify(cli *tool, rq_error *error) {
    struct findings found = {{.team = cli_team(&tool->ranks)}, .backend = &rq_cpu_backend};
    rq_report *report = &found.report;
    const bool leads = rq_team_leads(report->team);
    page_path = leads ? page_path : NULL;
    rq_output page = {0};
    bool ok = check_usage(error) &&
              (!page_path || rq_output_begin(&page, page_path, "<!doctype html>", error)) &&
              run_checks(tool, &found, error);
    const size_t failures = report->failure_count;
    rq_report_sort(report);
    cli_meter_clear(&tool->meter);
    ok = ok && (!page_path || rq_write_page(&page, report, found.model, found.source, error));
    ok = rq_output_end(&page, ok, error);
    rq_json_add_bool(&tool->json, tool->json.root, "ok", ok && !failures);
    if (ok && tool->wants_json) {
        rq_json_add_string(&tool->json, tool->json.root, "device", found.backend->name);
        rq_report_to_json(&tool->json, report, found.model, found.source);
    } else if (ok) {
        cli_print_summary(report, found.model, found.source, found.backend->name);
    }
    if (ok && failures && leads) {
        rq_error_set(error, RQ_CHECK_FAILED, "%zu failed check%s: %s%s", failures,
                     failures > 1 ? "s" : "", report->failures[0].message,
                     failures > 1 ? "; and more" : "");
        ok = false;
    }
    rq_checkpoint_close(found.model);
    rq_checkpoint_close(found.source);
    rq_arena_free(&report->arena);
    return ok;
}

int main(int argc, char **argv) {
    static const cli_tool definition = {
        .name = "requant-verify",
        .operands = "MODEL",
        .summary = "Checks a converted model's files against its manifest, and what the options "
                   "add.",
        .operand_count = 1,
        .options = options,
        .takes_device = true,
        .spreads = true,
        .run = verify,
    };
    return cli_main(&definition, argc, argv);
}
