/* Runs models and their source on texts, side by side and one layer at a time. */
#pragma once

#include "runtime/backend.h"
#include "verify/report.h"

typedef struct rq_text_check {
    rq_names paths;
    size_t max_tokens, skip;
    size_t context;            /* 0 takes 512, or the model's limit if that is lower */
    const rq_backend *backend; /* NULL measures the weights alone, as quickly as that can be done */
    bool ranks;                /* whether to find where the error arises, and give advice */
    bool spreads;              /* `max_tokens` over each text, and does not take its start */
    bool all_turns;            /* of a conversation are scored, and not the assistant's alone */
    bool int8_cache;           /* for the models, and never the source */
    bool needs_unseen;         /* a text that a model was calibrated on is then an error */
} rq_text_check;

/* Fills in each report's `texts`, after rq_verify_tensors. Where a model cannot be run beside the
 * source, a failure says why and it has none. One without a checkpoint is passed over. */
bool rq_verify_predictions(rq_candidate *candidates, size_t count, const rq_checkpoint *source,
                           const rq_text_check *check, const rq_observer *observer,
                           rq_error *error);

/* Records a failure unless each mean KL was measured, on finite weights, and is within the limit.
 */
bool rq_verify_max_kl(rq_report *report, double limit, rq_error *error);
