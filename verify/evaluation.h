/* Has the caller's evaluator run the models, and puts what it measures into their reports. */
#pragma once

#include "verify/model.h"

/* As rq_verify_predictions, which it stands in for. It ranks no tensors. */
bool rq_evaluate(const rq_evaluator *evaluator, rq_candidate *candidates, size_t count,
                 const rq_checkpoint *source, const rq_text_check *check, rq_error *error);
