/* Runs a model and its source on a text, side by side and one layer at a time. */
#pragma once

#include "runtime/backend.h"
#include "verify/report.h"

typedef struct rq_text_check {
    const char *path;
    size_t max_tokens, skip;
    size_t context;            /* 0 takes 512, or the model's limit if that is lower */
    const rq_backend *backend; /* runs the model; the source runs on the reference */
} rq_text_check;

/* Fills in `report->model`, after rq_verify_tensors. Where the two cannot be run side by side, a
 * failure says why and it stays NULL. */
bool rq_verify_model(rq_report *report, const rq_checkpoint *model, const rq_checkpoint *source,
                     const rq_text_check *check, const rq_observer *observer, rq_error *error);

/* Records a failure unless the mean KL was measured, on finite weights, and is within the limit. */
bool rq_verify_max_kl(rq_report *report, double limit, rq_error *error);
