#include "tools/verify_summary.h"

#include <string.h>

#include "tools/ranking.h"
#include "tools/terminal.h"

enum { FAILURES_SHOWN = 20 };

static void print_failures(const rq_report *report) {
    for (size_t i = 0; i < rq_min(report->failure_count, FAILURES_SHOWN); i++)
        cli_line(stdout, "FAILED %s: %s", report->failures[i].check, report->failures[i].message);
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

static void print_figures(const rq_model_error *found) {
    if (strcmp(found->device, "reference") == 0)
        cli_line(stdout, "text: %zu positions, in float arithmetic (the weights alone)",
                 found->tokens);
    else
        cli_line(stdout, "text: %zu positions, as the %s back end computes them", found->tokens,
                 found->device);
    cli_line(stdout, "  KL          mean %.3g ± %.2g, median %.3g ± %.2g, p99 %.3g ± %.2g",
             found->kl_mean.value, found->kl_mean.standard_error, found->kl_median.value,
             found->kl_median.standard_error, found->kl_p99.value, found->kl_p99.standard_error);
    cli_line(stdout, "  top token   the same at %.1f%% ± %.1f%%", 100 * found->top1_agreement.value,
             100 * found->top1_agreement.standard_error);
    cli_line(stdout, "  perplexity  %.2f ± %.2f, from the source's %.2f ± %.2f",
             found->perplexity.value, found->perplexity.standard_error,
             found->source_perplexity.value, found->source_perplexity.standard_error);
    double rerouted = 0, routed = 0;
    for (size_t i = 0; i < found->layer_count; i++) {
        rerouted += found->layers[i].rerouted;
        routed += found->layers[i].routed;
    }
    if (routed)
        cli_line(stdout, "  routing     %.1f%% of tokens reach other experts in an average layer",
                 100 * rerouted / routed);
}

static void print_causes(const rq_model_error *found, uint64_t model_bytes) {
    if (found->ranked_count)
        cli_line(stdout, "largest estimated shares of the KL:");
    for (size_t i = 0; i < rq_min(found->ranked_count, CLI_RANKED); i++) {
        const rq_tensor_error *entry = found->ranking[i];
        cli_line(stdout, "  %5.1f%%  %-10s %s", 100 * entry->kl_share,
                 rq_tensor_label(entry->tensor).text, entry->tensor->name);
    }
    if (!found->advice_count)
        return;
    rq_advice sum = {0};
    for (size_t i = 0; i < found->advice_count; i++) {
        sum.added_bytes += found->advice[i].added_bytes;
        sum.kl_saved += found->advice[i].kl_saved;
    }
    cli_line(stdout, "advice: for %s more (%.1f%%), an estimated %.0f%% less KL:",
             rq_size_label(sum.added_bytes).text,
             100 * (double)sum.added_bytes / (double)model_bytes,
             100 * sum.kl_saved / found->kl_mean.value);
    for (size_t i = 0; i < found->advice_count; i++)
        cli_line(stdout, "  --rule '%s'%s", found->advice[i].rule,
                 i + 1 < found->advice_count ? " \\" : "");
}

void cli_print_summary(const rq_report *report, const rq_checkpoint *model, bool has_source,
                       const char *device) {
    print_failures(report);
    if (!model)
        return;
    if (report->file_count)
        cli_line(stdout, "hashes: %zu files and %zu tensors match the manifest", report->file_count,
                 model->tensor_count);
    else
        cli_line(stdout, "hashes: this format has none");
    if (has_source)
        print_tensors(report);
    print_kernels(report, device);
    if (report->model) {
        print_figures(report->model);
        print_causes(report->model, rq_checkpoint_bytes(model));
    }
    if (!report->failure_count && report->model)
        cli_line(stdout, "ok: %s", rq_report_verdict(report));
    else if (!report->failure_count)
        cli_line(stdout, "ok");
}
