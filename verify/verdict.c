#include "verify/verdict.h"

#include <float.h>

#include "verify/agreement.h"

#define NO_PREDICTIONS "; predictions were not measured"

/* Below this, a tensor's error is more than half as large as the tensor. */
static const double far_sqnr_db = 6;

/* Each holds below a mean KL or, for an encoder, below 1 − the mean cosine. */
static const struct {
    double kl, distance;
    const char *text;
    bool is_good;
} grades[] = {
    {DBL_TRUE_MIN, DBL_TRUE_MIN, "predicts exactly as its source does", true},
    {0.01, 0.001, "very close to its source", true},
    {RQ_CLOSE_KL, 0.01, "close to its source, with a small loss", true},
    {1, 0.1, "clearly worse than its source", false},
    {INFINITY, INFINITY, "far from its source", false},
};

static bool earns(const rq_model_error *found, size_t grade) {
    return rq_has_agreement(found) ? 1 - rq_deciding_cosine(found) < grades[grade].distance
                                   : found->kl_mean.value < grades[grade].kl;
}

static void judge_predictions(rq_report *report) {
    size_t i = 0;
    while (i + 1 < RQ_COUNT(grades) && !earns(report->model, i))
        i++;
    report->verdict.text = grades[i].text;
    report->verdict.is_good = grades[i].is_good || report->gates_kl || report->gates_cosine;
}

static bool judge_weights(rq_report *report, rq_error *error) {
    rq_verdict *verdict = &report->verdict;
    double worst = INFINITY;
    for (size_t i = 0; i < report->tensor_count; i++) {
        const rq_tensor_error *entry = &report->tensors[i];
        worst = fmin(worst, rq_sqnr_db(&entry->stats));
        if (entry->tensor->shape.rank == 3)
            worst = fmin(worst, rq_sqnr_db(&entry->worst));
    }
    verdict->is_good = worst >= far_sqnr_db || report->gates_sqnr;
    if (worst == INFINITY)
        verdict->text = "weights are exactly its source's" NO_PREDICTIONS;
    else
        verdict->text =
            rq_arena_printf(&report->arena, error,
                            "weights are %s its source's, the worst at %.1f dB" NO_PREDICTIONS,
                            worst >= far_sqnr_db ? "near" : "far from", worst);
    return verdict->text;
}

static bool judge(rq_report *report, rq_error *error) {
    rq_verdict *verdict = &report->verdict;
    if (report->failure_count) {
        verdict->text = "failed";
    } else if (report->model) {
        judge_predictions(report);
    } else if (report->has_source) {
        return judge_weights(report, error);
    } else if (report->changes) {
        verdict->is_good = true;
        verdict->text =
            "changed since requant wrote it; weights are readable and finite" NO_PREDICTIONS;
    } else {
        verdict->is_good = true;
        verdict->text = report->file_count ? "files are intact" NO_PREDICTIONS
                                           : "weights are readable and finite" NO_PREDICTIONS;
    }
    return true;
}

static bool add_measured(rq_report *report, const char *phrase, rq_error *error) {
    return phrase && rq_names_add(&report->verdict.measured, &report->arena, phrase, error);
}

static bool list_predictions(rq_report *report, rq_error *error) {
    const rq_model_error *found = report->model;
    if (!found)
        return rq_report_gap(report, error, "predictions, which %s compares",
                             report->has_source ? "--text" : "--source with --text");
    rq_arena *arena = &report->arena;
    size_t tokens = 0;
    for (size_t i = 0; i < report->text_count; i++)
        tokens += report->texts[i].tokens;
    const char *texts = report->text_count > 1
                            ? rq_arena_printf(arena, error, " of %zu texts, of which %s decides",
                                              report->text_count, rq_path_name(found->path))
                            : "";
    const char *where = report->evaluator  ? "in float arithmetic, in "
                        : found->precision ? "in float arithmetic"
                                           : "on the back end ";
    const char *phrase =
        texts ? rq_arena_printf(arena, error, "%s at %zu position%s%s, %s%s",
                                rq_has_agreement(found) ? "outputs" : "predictions", tokens,
                                tokens == 1 ? "" : "s", texts, where,
                                found->precision && !report->evaluator ? "" : found->device)
              : NULL;
    if (!add_measured(report, phrase, error))
        return false;
    if (report->evaluator)
        return rq_report_gap(report, error, "each tensor's share of the error");
    return !found->precision ||
           rq_report_gap(report, error, "a back end's own rounding, which --device adds");
}

static bool list_scope(rq_report *report, const rq_checkpoint *model, const char *device,
                       rq_error *error) {
    if (!model)
        return add_measured(report, "hashes", error) &&
               rq_report_gap(report, error, "anything else, since the files are damaged");
    const char *own = report->file_count ? "hashes" : "that each weight is finite";
    if (!add_measured(report, own, error))
        return false;
    if (report->has_source
            ? !add_measured(report, "weights and settings against the source's", error)
            : !rq_report_gap(report, error, "weights and settings, which --source compares"))
        return false;
    if (report->kernel_count &&
        !add_measured(report, rq_arena_printf(&report->arena, error, "kernels on %s", device),
                      error))
        return false;
    return list_predictions(report, error);
}

bool rq_reach_verdict(rq_report *report, const rq_checkpoint *model, const char *device,
                      rq_error *error) {
    return judge(report, error) && list_scope(report, model, device, error);
}
