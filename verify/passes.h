/* Takes a text through both models of a pair, a layer at a time. */
#pragma once

#include "verify/heads.h"
#include "verify/pair.h"

/* For each scored position. */
typedef struct rq_scored_positions {
    size_t count;
    size_t *indices; /* in the text */
    rq_prediction *source, *model;
} rq_scored_positions;

/* Also records the layers' drift, and each tensor's effect, in the pair's report. */
bool rq_run_passes(const rq_pair *pair, const rq_corpus *corpus, rq_scored_positions *scored,
                   rq_arena *arena, rq_error *error);
