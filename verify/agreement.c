#include "verify/agreement.h"

static double lower(double a, double b) {
    return isnan(a) || a < b ? a : b;
}

static rq_agreement sum_up(const double *cosines, size_t count) {
    const double n = (double)count;
    double sum = 0, squares = 0, worst = INFINITY;
    for (size_t i = 0; i < count; i++) {
        sum += cosines[i];
        worst = lower(worst, cosines[i]);
    }
    for (size_t i = 0; i < count; i++)
        squares += pow(cosines[i] - sum / n, 2);
    return (rq_agreement){{sum / n, sqrt(squares / (n - 1) / n)}, worst};
}

void rq_score_agreement(rq_model_error *found, const rq_measurements *given) {
    found->tokens = given->count;
    found->embeddings = given->embedding_count;
    found->token_cosine = sum_up(given->token_cosines, given->count);
    found->embedding_cosine = sum_up(given->embedding_cosines, given->embedding_count);
    found->kl_mean = (rq_estimate){NAN, NAN};
}

double rq_deciding_cosine(const rq_model_error *found) {
    return lower(found->token_cosine.mean.value, found->embedding_cosine.mean.value);
}

bool rq_verify_min_cosine(rq_report *report, double limit, rq_error *error) {
    rq_failure failure = {"min-cosine", .measured = true, .value = NAN, .limit = limit};
    const rq_model_error *found = report->model;
    report->gates_cosine = true;
    if (!rq_has_agreement(found))
        return rq_report_failure(report, failure, error, "the cosine could not be measured%s",
                                 found ? ": this model predicts tokens, so use --max-kl" : "");
    /* The text may never reach the token that holds it. */
    if (rq_report_has_failed(report, "finite"))
        return rq_report_failure(report, failure, error,
                                 "NaN or infinity passes no limit on the cosine");
    const bool several = report->text_count > 1;
    failure.value = rq_deciding_cosine(found);
    const bool of_tokens = failure.value == found->token_cosine.mean.value;
    return failure.value >= limit ||
           rq_report_failure(report, failure, error,
                             "the mean cosine of the %s%s%s is %.6f, below the limit of %.9g",
                             of_tokens ? "token states" : "embeddings", several ? " on " : "",
                             several ? found->path : "", failure.value, limit);
}
