/* Runs a model as its engine will: compressed-tensors' schemes may round inputs and the cache. */
#pragma once

#include "runtime/streaming.h"
#include "verify/report.h"

/* Whether its config asks an engine for any such rounding, and whether it does so in a form that
 * rq_deploy reads. */
bool rq_rounds_activations(const rq_checkpoint *model);
bool rq_can_deploy(const rq_checkpoint *model);

/* Has a streamer on the reference back end round likewise, and tells the report if that is all. */
bool rq_deploy(rq_streamer *streamer, rq_report *report, rq_error *error);
