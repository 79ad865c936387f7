/* The search for trellis codes is the one encoding that takes long. So a conversion says how long,
 * and gives it to a GPU where it has one. */
#pragma once

#include "convert/calibration/quantized.h"
#include "convert/plan.h"

bool rq_plan_has_trellis(const rq_plan *plan);

/* About how long this machine's threads take to search a file's trellises, by timing a little of
 * that. `rates` starts zeroed, and keeps what was timed. */
typedef struct rq_search_rates {
    double seconds[8]; /* of a stream on one thread, by its bits */
} rq_search_rates;

double rq_search_seconds(const rq_planned_file *file, rq_search_rates *rates);

/* Tells the observer of a wait that is worth a word, with that of any calibration. */
void rq_announce_search(const rq_plan *plan, double seconds, const rq_observer *observer);

/* A file's trellises from their weights alone, in the order of its tensors. Any other tensor is
 * left as zeros. `*unsound` is set where a value is refused. */
const rq_quantized *rq_search_on_device(const rq_planned_file *file, const rq_algebra *algebra,
                                        bool *unsound, rq_arena *arena, rq_error *error);
