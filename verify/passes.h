/* Takes texts through a source and its models, a layer at a time. */
#pragma once

#include "runtime/corpus.h"
#include "verify/heads.h"
#include "verify/lanes.h"

typedef struct rq_scored_text {
    rq_corpus corpus;
    size_t skip; /* at the start of each window */

    /* For each scored position. */
    size_t count;
    size_t *indices;             /* in the text */
    rq_prediction **predictions; /* by lane */
} rq_scored_text;

/* Every position is scored but the last of a window, its first `skip`, and one that predicts a
 * token of a prompt. */
size_t rq_count_scored(const rq_corpus *corpus, size_t skip);

/* Scores each text. It also records the layers' drift, and each tensor's effect, in the reports'
 * `texts`. What it finds for a model and a text does not depend on the other models and texts. */
bool rq_run_passes(const rq_lanes *lanes, rq_scored_text *texts, size_t text_count, rq_arena *arena,
                   rq_error *error);
