/* How far each tensor lies from its source. */
#pragma once

#include "base/observer.h"
#include "verify/report.h"

/* A tensor that only one side has, another shape, and a value that is not finite are failures.
 * With a NULL source, only the last is looked for, and no errors are recorded. */
bool rq_verify_tensors(rq_report *report, const rq_checkpoint *model, const rq_checkpoint *source,
                       const rq_observer *observer, rq_error *error);

/* Records a failure for each measured tensor that is below the limit, or has an expert that is. */
bool rq_verify_min_sqnr(rq_report *report, double limit, rq_error *error);
