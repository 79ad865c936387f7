/* requant-verify: is a model intact, how far is it from its source, and do the kernels agree? */
#include <math.h>

#include "formats/manifest.h"
#include "tools/cli.h"
#include "tools/ranking.h"
#include "verify/integrity.h"
#include "verify/kernels.h"
#include "verify/tensors.h"

enum { FAILURES_SHOWN = 20 };

static const char *source_path;
static double min_sqnr = NAN;
static bool check_kernels;

static const cli_option options[] = {
    {"source", "SRC", "measure each tensor's error against this checkpoint", .text = &source_path},
    {"min-sqnr", "DB", "fail if a tensor's signal-to-noise ratio is lower; needs --source",
     .number = &min_sqnr, .min = -INFINITY},
    {"kernels", NULL, "check the device's kernels against reference dequantization",
     .flag = &check_kernels},
    {0},
};

struct findings {
    rq_report report;
    rq_checkpoint *model, *source;
    const rq_backend *backend;
};

static bool run_checks(cli *tool, struct findings *found, rq_error *error) {
    rq_report *report = &found->report;
    const rq_observer *observer = &tool->observer;
    if (!isnan(min_sqnr) && !source_path)
        return rq_fail_usage(error, "--min-sqnr needs --source");
    if (check_kernels && !(found->backend = cli_backend(tool, error)))
        return false;
    if (!rq_verify_files(report, tool->operands[0], observer, error))
        return false;
    if (report->failure_count)
        return true; /* damaged files are not parsed */
    if (!(found->model = rq_checkpoint_open(tool->operands[0], error)))
        return false;
    if (source_path && !(rq_require_intact(source_path, observer, error) &&
                         (found->source = rq_checkpoint_open(source_path, error))))
        return false;
    if ((found->source || !report->file_count) &&
        !rq_verify_tensors(report, found->model, found->source, observer, error))
        return false;
    return (isnan(min_sqnr) || rq_verify_min_sqnr(report, min_sqnr, error)) &&
           (!check_kernels ||
            rq_verify_kernels(report, found->model, found->backend, observer, error));
}

static void report_as_json(rq_json_builder *json, const struct findings *found) {
    const rq_report *report = &found->report;
    rq_json_add_string(json, json->root, "device", found->backend->name);
    cJSON *failures = rq_json_add_array(json, json->root, "failures");
    for (size_t i = 0; i < report->failure_count; i++) {
        const rq_failure *failure = &report->failures[i];
        cJSON *item = rq_json_add_object(json, failures, NULL);
        rq_json_add_string(json, item, "check", failure->check);
        rq_json_add_string(json, item, "file", failure->file);
        rq_json_add_string(json, item, "tensor", failure->tensor);
        rq_json_add_number(json, item, "value", failure->measured ? failure->value : NAN);
        rq_json_add_number(json, item, "limit", failure->measured ? failure->limit : NAN);
        rq_json_add_string(json, item, "message", failure->message);
    }
    cJSON *tensors = rq_json_add_array(json, json->root, "tensors");
    for (size_t i = 0; i < report->tensor_count; i++) {
        cJSON *item = rq_json_add_object(json, tensors, NULL);
        rq_json_add_string(json, item, "name", report->tensors[i].tensor->name);
        rq_json_add_bool(json, item, "exact", report->tensors[i].stats.noise == 0);
        rq_stats_to_json(json, item, &report->tensors[i].stats);
    }
    cJSON *kernels = check_kernels ? rq_json_add_array(json, json->root, "kernels") : NULL;
    for (size_t i = 0; i < report->kernel_count; i++) {
        cJSON *item = rq_json_add_object(json, kernels, NULL);
        rq_json_add_string(json, item, "name", report->kernels[i].name.text);
        rq_json_add_number(json, item, "error", report->kernels[i].error);
        rq_json_add_number(json, item, "tolerance", report->kernels[i].tolerance);
    }
}

static void report_as_text(const struct findings *found) {
    const rq_report *report = &found->report;
    for (size_t i = 0; i < rq_min(report->failure_count, FAILURES_SHOWN); i++)
        cli_line(stdout, "FAILED %s: %s", report->failures[i].check, report->failures[i].message);
    if (report->failure_count > FAILURES_SHOWN)
        cli_line(stdout, "and %zu more, which --json lists",
                 report->failure_count - FAILURES_SHOWN);
    if (!found->model)
        return;
    if (report->file_count)
        cli_line(stdout, "hashes: %zu files and %zu tensors match the manifest", report->file_count,
                 found->model->tensor_count);
    else
        cli_line(stdout, "hashes: this format has none");

    cli_ranking ranking = {0};
    size_t exact = 0;
    for (size_t i = 0; i < report->tensor_count; i++) {
        const rq_tensor_error *entry = &report->tensors[i];
        cli_rank(&ranking, entry->tensor->name, entry->tensor->encoding, &entry->stats);
        exact += entry->stats.noise == 0;
    }
    if (found->source)
        cli_line(stdout, "source: %zu tensors compared, %zu exact", report->tensor_count, exact);
    cli_print_ranking(&ranking);

    if (check_kernels)
        cli_line(stdout, "kernels on %s, by normalized squared error:", found->backend->name);
    for (size_t i = 0; i < report->kernel_count; i++)
        cli_line(stdout, "  %-22s %-8.2g (limit %g)", report->kernels[i].name.text,
                 report->kernels[i].error, report->kernels[i].tolerance);
    if (!report->failure_count)
        cli_line(stdout, "ok");
}

static bool verify(cli *tool, rq_error *error) {
    struct findings found = {.backend = &rq_cpu_backend};
    bool ok = run_checks(tool, &found, error);
    const size_t failures = found.report.failure_count;
    rq_report_sort(&found.report);
    cli_meter_clear(&tool->meter);
    rq_json_add_bool(&tool->json, tool->json.root, "ok", ok && !failures);
    if (ok && tool->wants_json)
        report_as_json(&tool->json, &found);
    else if (ok)
        report_as_text(&found);
    if (ok && failures) {
        rq_error_set(error, RQ_CHECK_FAILED, "%zu failed check%s: %s%s", failures,
                     failures > 1 ? "s" : "", found.report.failures[0].message,
                     failures > 1 ? "; and more" : "");
        ok = false;
    }
    rq_checkpoint_close(found.model);
    rq_checkpoint_close(found.source);
    rq_arena_free(&found.report.arena);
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
        .run = verify,
    };
    return cli_main(&definition, argc, argv);
}
