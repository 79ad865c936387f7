/* Sums up how an encoder's outputs agree with its source's, where there is no KL to take. */
#pragma once

#include "verify/report.h"

void rq_score_agreement(rq_model_error *found, const rq_measurements *given);

static inline bool rq_has_agreement(const rq_model_error *found) {
    return found && found->embeddings;
}

/* The lower of the two means, or NaN if either is. */
double rq_deciding_cosine(const rq_model_error *found);

/* Records a failure unless that was measured, on finite weights, and reaches the limit. */
bool rq_verify_min_cosine(rq_report *report, double limit, rq_error *error);
