/* Which of several models is closest to the source, and which to use. */
#pragma once

#include "base/json.h"
#include "verify/interval.h"

typedef struct rq_place {
    const rq_candidate *candidate;
    const rq_model_error *found;
    bool on_frontier; /* no other is as small and closer, or as close and smaller */
} rq_place;

/* The models that have a finite KL on a text, lowest first. */
typedef struct rq_ranking {
    const char *text;
    rq_place *places;
    size_t count;
} rq_ranking;

typedef struct rq_selection {
    const rq_candidate *candidates;
    rq_ranking *rankings; /* for each text; none where no model has a KL */
    size_t ranking_count;
    rq_ranking overall;         /* by each model's worst text */
    double kl_limit;            /* up to which a model will do */
    const rq_candidate *chosen; /* NULL if none will do */
    const char *advice;         /* a sentence; NULL where there is no ranking */
} rq_selection;

/* After all the checks. `max_kl` is the user's limit, or NaN. */
bool rq_select(rq_selection *selection, const rq_candidate *candidates, size_t count, double max_kl,
               rq_arena *arena, rq_error *error);

/* Why its place may mislead: the checks that it failed, and whether it has seen the text. */
rq_label rq_place_flags(const rq_place *place);

/* By how much the second's mean KL is higher. Windows that are not the same give no interval. */
rq_interval rq_place_difference(const rq_place *closer, const rq_place *farther);

void rq_selection_to_json(rq_json_builder *json, cJSON *parent, const rq_selection *selection);
