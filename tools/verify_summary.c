#include "tools/verify_summary.h"

#include <stdlib.h>
#include <string.h>

#include "formats/gguf/digests.h"
#include "formats/gguf/gguf.h"
#include "tools/ranking.h"
#include "tools/terminal.h"
#include "tools/verify_ranking.h"
#include "verify/advice.h"

enum { FAILURES_SHOWN = 20, CELL_WIDTH = 10 };

/* `subject` is NULL where there is only one model. */
static void print_failures(const rq_report *report, const char *subject) {
    for (size_t i = 0; i < rq_min(report->failure_count, FAILURES_SHOWN); i++)
        cli_line(stdout, "FAILED %s: %s%s%s", report->failures[i].check, subject ? subject : "",
                 subject ? ": " : "", report->failures[i].message);
    if (report->failure_count > FAILURES_SHOWN)
        cli_line(stdout, "and %zu more, which --json lists",
                 report->failure_count - FAILURES_SHOWN);
}

static void print_tensors(const rq_report *report) {
    cli_ranking ranking = {0};
    size_t exact = 0;
    for (size_t i = 0; i < report->tensor_count; i++) {
        const rq_tensor_error *entry = &report->tensors[i];
        cli_rank(&ranking, entry->tensor->name, entry->tensor->encoding, &entry->stats);
        exact += entry->stats.noise == 0;
    }
    cli_line(stdout, "source: %zu tensors compared, %zu exact", report->tensor_count, exact);
    if (!report->model)
        cli_print_ranking(&ranking);
}

static void print_kernels(const rq_report *report, const char *device) {
    if (report->kernel_count)
        cli_line(stdout, "kernels on %s, by normalized squared error:", device);
    for (size_t i = 0; i < report->kernel_count; i++)
        cli_line(stdout, "  %-22s %-8.2g (limit %g)", report->kernels[i].name.text,
                 report->kernels[i].error, report->kernels[i].tolerance);
}

typedef enum notation { SMALL, PERCENT, LARGE } notation;

static int spell_number(char *text, size_t size, double value, notation how, int digits) {
    if (!isfinite(value))
        return snprintf(text, size, "not finite");
    return how == SMALL     ? snprintf(text, size, "%.*g", digits, value)
           : how == PERCENT ? snprintf(text, size, "%.1f%%", 100 * value)
                            : snprintf(text, size, value < 1e9 ? "%.2f" : "%.2g", value);
}

/* With its standard error, where there is one. */
static rq_label spelt(rq_estimate estimate, notation how) {
    enum { NUMBER_BYTES = 48 };
    rq_label label;
    char *end = label.text + spell_number(label.text, NUMBER_BYTES, estimate.value, how, 3);
    if (isfinite(estimate.standard_error))
        spell_number(stpcpy(end, " ± "), NUMBER_BYTES, estimate.standard_error, how, 2);
    return label;
}

static void print_figures(const rq_model_error *found) {
    const char *plural = found->tokens == 1 ? "" : "s";
    const char *whose = found->replies_only ? " in the assistant's turns" : "";
    if (found->precision)
        cli_line(stdout, "text: %zu position%s%s, in float arithmetic%s (%s)", found->tokens,
                 plural, whose, strcmp(found->precision, "bf16") == 0 ? " with bf16 products" : "",
                 found->rounds_activations ? "activations rounded as the config asks"
                 : found->int8_cache       ? "the weights and the cache"
                                           : "the weights alone");
    else
        cli_line(stdout, "text: %zu position%s%s, on the %s back end", found->tokens, plural, whose,
                 found->device);
    if (found->int8_cache)
        cli_line(stdout, "  cache       8 bits, beside the source's floats");
    cli_line(stdout, "  KL          mean %s, median %s, p99 %s", spelt(found->kl_mean, SMALL).text,
             spelt(found->kl_median, SMALL).text, spelt(found->kl_p99, SMALL).text);
    cli_line(stdout, "  top token   the same at %s", spelt(found->top1_agreement, PERCENT).text);
    cli_line(stdout, "  perplexity  %s, from the source's %s", spelt(found->perplexity, LARGE).text,
             spelt(found->source_perplexity, LARGE).text);
    double rerouted = 0, routed = 0;
    for (size_t i = 0; i < found->layer_count; i++) {
        rerouted += found->layers[i].rerouted;
        routed += found->layers[i].routed;
    }
    if (routed)
        cli_line(stdout, "  routing     %.1f%% of tokens reach other experts in an average layer",
                 100 * rerouted / routed);
}

static void print_causes(const rq_model_error *found) {
    if (found->ranked_count)
        cli_line(stdout, "largest estimated shares of the KL:");
    for (size_t i = 0; i < rq_min(found->ranked_count, CLI_RANKED); i++) {
        const rq_tensor_effect *entry = found->ranking[i];
        cli_line(stdout, "  %5.1f%%  %-10s %s", 100 * entry->kl_share,
                 rq_tensor_label(entry->tensor).text, entry->tensor->name);
    }
}

/* The GGUF itself is the recipe, since another tool may have made it. */
static void print_conversion(const rq_verify_job *job, const rq_candidate *candidate) {
    const rq_gguf_record *record = &candidate->report.record;
    const rq_checkpoint *model = candidate->checkpoint;
    /* A directory that stands for its one GGUF, or a store of blobs, is no place for another. */
    const char *home = rq_names_a_gguf(candidate->path) ? model->directory : ".";
    char *words = NULL, *destination = NULL;
    size_t size;
    FILE *out = open_memstream(&words, &size);
    if (!out)
        return;
    if (asprintf(&destination, "%s/%s-advised.gguf", home, model->name) >= 0) {
        cli_put_argument(out, job->source_path);
        cli_put_argument(out, destination);
        free(destination);
    }
    for (size_t i = 0; i < job->adapters.count; i++) {
        cli_put_argument(out, "--lora");
        cli_put_argument(out, job->adapters.names[i]);
    }
    cli_put_argument(out, "--recipe");
    cli_put_argument(out, record->shards.headers[0]->file.path);
    if (record->is_current)
        fputs(rq_gguf_rounding_options(&record->recipe).text, out);
    if (fclose(out) == 0)
        cli_line(stdout, "  requant-convert%s \\", words);
    free(words);
}

static void print_advice(const rq_verify_job *job, const rq_candidate *candidate) {
    const rq_checkpoint *model = candidate->checkpoint;
    const rq_model_error *found = candidate->report.model;
    if (!found->advice_count)
        return;
    const bool is_gguf = rq_advised_format(model) == RQ_GGUF_FORMAT;
    rq_advice sum = {0};
    for (size_t i = 0; i < found->advice_count; i++) {
        sum.added_bytes += found->advice[i].added_bytes;
        sum.kl_saved += found->advice[i].kl_saved;
    }
    cli_line(stdout, "advice: for %s more (%.1f%%), an estimated %.0f%% less KL%s:",
             rq_size_label(sum.added_bytes).text,
             100 * (double)sum.added_bytes / (double)rq_checkpoint_bytes(model),
             100 * sum.kl_saved / found->kl_mean.value,
             is_gguf ? ", with the same calibration" : "");
    if (candidate->report.record.shards.count)
        print_conversion(job, candidate);
    for (size_t i = 0; i < found->advice_count; i++)
        cli_line(stdout, "  --rule '%s'%s", found->advice[i].rule,
                 i + 1 < found->advice_count ? " \\" : "");
}

/* A line of a table. What does not fit is cut off. */
struct line {
    char text[2048];
};

static void add_cell(struct line *line, int width, const char *cell) {
    const size_t used = strlen(line->text);
    snprintf(line->text + used, sizeof line->text - used, "%*s  ", width, cell);
}

static int width_of(const rq_model_error *text) {
    return (int)rq_max(strlen(rq_path_name(text->path)), CELL_WIDTH);
}

/* The columns are the texts of `measured`. */
static void print_row(const rq_candidate *candidate, const rq_report *measured, int name_width) {
    const rq_report *report = &candidate->report;
    const rq_checkpoint *model = candidate->checkpoint;
    struct line line = {""};
    add_cell(&line, -name_width, candidate->path);
    add_cell(&line, CELL_WIDTH, model ? rq_size_label(rq_checkpoint_bytes(model)).text : "-");
    for (size_t i = 0; i < measured->text_count; i++) {
        rq_label kl = {"-"};
        if (report->text_count)
            spell_number(kl.text, sizeof kl.text, report->texts[i].kl_mean.value, SMALL, 3);
        add_cell(&line, width_of(&measured->texts[i]), kl.text);
    }
    cli_line(stdout, "%s%s", line.text, report->verdict.text);
}

static void print_table(const rq_candidate *candidates, size_t count) {
    const rq_report *measured = &candidates->report;
    size_t name_width = strlen("model");
    for (size_t i = 0; i < count; i++) {
        name_width = rq_max(name_width, strlen(candidates[i].path));
        if (candidates[i].report.text_count)
            measured = &candidates[i].report;
    }
    struct line line = {""};
    add_cell(&line, -(int)name_width, "model");
    add_cell(&line, CELL_WIDTH, "size");
    for (size_t i = 0; i < measured->text_count; i++)
        add_cell(&line, width_of(&measured->texts[i]), rq_path_name(measured->texts[i].path));
    if (measured->text_count)
        cli_line(stdout, "mean KL by text:");
    cli_line(stdout, "%sverdict", line.text);
    for (size_t i = 0; i < count; i++)
        print_row(&candidates[i], measured, (int)name_width);
}

static void print_hashes(const rq_report *report, const rq_checkpoint *model) {
    const rq_gguf_record *record = &report->record;
    if (record->version)
        cli_line(stdout, "written by: %s", rq_gguf_record_label(record).text);
    if (report->changes)
        cli_line(stdout, "hashes: changed since requant wrote it: %s", report->changes);
    else if (!report->file_count)
        cli_line(stdout, "hashes: this %s has none", record->shards.count ? "file" : "format");
    else if (record->shards.count)
        cli_line(stdout, "hashes: the metadata and %zu tensors match the record",
                 rq_gguf_count_tensors(&record->shards));
    else
        cli_line(stdout, "hashes: %zu files and %zu tensors match the manifest", report->file_count,
                 model->tensor_count);
    const rq_tensor *worst = report->has_source ? NULL : rq_gguf_worst_recorded(record, model);
    if (worst)
        cli_line(stdout, "recorded errors: the worst is %.2f dB, in %s",
                 rq_sqnr_db(rq_gguf_recorded_error(record, worst)), worst->name);
}

static void print_findings(const rq_verify_job *job, const rq_candidate *candidate) {
    const rq_report *report = &candidate->report;
    const rq_checkpoint *model = candidate->checkpoint;
    print_hashes(report, model);
    if (report->has_source) {
        if (report->other_settings)
            cli_line(stdout, "settings: not the source's");
        else
            cli_line(stdout, "settings: no difference found in the config, tokenizer, templates, "
                             "stop tokens, sampling or other files");
        print_tensors(report);
    }
    print_kernels(report, job->backend->name);
    if (report->text_count > 1) {
        print_table(candidate, 1);
        cli_line(stdout, "the worst is %s", report->model->path);
    }
    if (report->model) {
        print_figures(report->model);
        print_causes(report->model);
        print_advice(job, candidate);
    }
    for (size_t i = 0; i < report->verdict.not_measured.count; i++)
        cli_line(stdout, "not measured: %s", report->verdict.not_measured.names[i]);
}

void cli_print_summary(const rq_verify_job *job, bool quiet) {
    const rq_candidate *candidates = job->candidates;
    const size_t count = job->count;
    for (size_t i = 0; i < count; i++)
        print_failures(&candidates[i].report, count > 1 ? candidates[i].path : NULL);
    if (count > 1) {
        for (size_t i = 0; !quiet && i < job->selection.ranking_count; i++)
            cli_print_places(&job->selection.rankings[i]);
        print_table(candidates, count);
        if (job->selection.advice)
            cli_line(stdout, "advice: %s", job->selection.advice);
        return;
    }
    if (candidates->checkpoint && !quiet)
        print_findings(job, candidates);
    cli_line(stdout, "verdict: %s", candidates->report.verdict.text);
}
