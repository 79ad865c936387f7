/* A bit allocation that a few conversion rules can spell. */
#pragma once

#include "quant/format.h"
#include "verify/report.h"

/* Fills in the advice of `report->model` from its ranking, the most KL for a byte first. No two
 * rules name the same tensor. They add at most a tenth to the model's size, unless the first alone
 * is more. They name only encodings that the model's format holds. */
bool rq_advise(rq_report *report, const rq_checkpoint *model, rq_error *error);

/* That of the conversion which would follow the advice. */
rq_format rq_advised_format(const rq_checkpoint *model);
