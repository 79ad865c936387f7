/* Runs a model as its engine will: compressed-tensors' schemes may round inputs and the cache. */
#pragma once

#include "runtime/streaming.h"
#include "verify/report.h"

/* Whether its config asks for any such rounding. */
bool rq_rounds_activations(const rq_checkpoint *model);

/* Has a streamer on the reference back end round likewise. What it cannot follow becomes a gap in
 * the report. */
bool rq_deploy(rq_streamer *streamer, rq_report *report, rq_error *error);
