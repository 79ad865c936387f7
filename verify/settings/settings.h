/* Everything besides weights that changes what a model says. */
#pragma once

#include "verify/report.h"

/* Compares by meaning, so the two may be in any formats. Each difference is a failure, and what one
 * of the formats cannot say is listed as not measured. */
bool rq_verify_settings(rq_report *report, const rq_checkpoint *model, const rq_checkpoint *source,
                        rq_error *error);
