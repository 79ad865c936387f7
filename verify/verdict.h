/* What the findings come to, and how far they reach. */
#pragma once

#include "verify/report.h"

/* Completes the report's verdict. `model` is NULL where its files are damaged, and `device` is the
 * one whose kernels were checked. */
bool rq_reach_verdict(rq_report *report, const rq_checkpoint *model, const char *device,
                      rq_error *error);
