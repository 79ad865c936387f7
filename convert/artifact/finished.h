/* Whether a destination already holds what a plan would write. */
#pragma once

#include "convert/plan.h"

/* It does if the plan leads to the same manifest, its files are intact, and the source has the
 * same fingerprint. Then `*file_bytes` is the size of those files, and the plan has their results.
 * Otherwise it is zero, and `why` has the reason. */
bool rq_check_finished(const rq_plan *plan, const char *destination, const rq_observer *observer,
                       uint64_t *file_bytes, rq_error *why, rq_error *error);
