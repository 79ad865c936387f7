/* A bit allocation that a few conversion rules can spell. */
#pragma once

#include "verify/report.h"

/* Fills in the advice of `report->model` from its ranking, the most KL for a byte first. No two
 * rules name the same tensor. They add at most a tenth to the model's size, unless the first alone
 * is more. */
bool rq_advise(rq_report *report, rq_error *error);
