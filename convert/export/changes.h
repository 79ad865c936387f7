/* Tells the user what a target does not hold as the source has it. */
#pragma once

#include "convert/export/plan.h"

/* Once it is laid out. */
void rq_warn_of_omissions(const rq_export_plan *plan, const char *target);

/* Once it is written. */
void rq_warn_of_changes(const rq_export_plan *plan, const char *target, const char *destination);
