/* Calibration's corpus, from the user's files and from what the model writes. */
#pragma once

#include "convert/evidence/own_text.h"
#include "runtime/corpus.h"

/* Starts zeroed. */
typedef struct rq_texts {
    /* The options set these. A number that is zero takes its default. */
    rq_names paths;
    bool model_writes;
    uint64_t max_tokens, context;

    rq_corpus corpus;
    rq_own_text own;
} rq_texts;

/* Each text gets an equal share of the tokens, and what a short one leaves goes to the others. */
bool rq_texts_gather(rq_texts *texts, const rq_text_use *use, const rq_observer *observer,
                     rq_arena *arena, rq_error *error);

/* About how long writing and calibrating take with the defaults. Zero if the model cannot write. */
double rq_self_calibration_seconds(const rq_checkpoint *source);
