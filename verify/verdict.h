/* What the findings come to, and how far they reach. */
#pragma once

#include "verify/report.h"

#define RQ_CLOSE_KL 0.1 /* a model is close to its source up to this mean KL */

/* Completes the report's verdict. `model` is NULL where its files are damaged, and `device` is the
 * one whose kernels were checked. */
bool rq_reach_verdict(rq_report *report, const rq_checkpoint *model, const char *device,
                      rq_error *error);
