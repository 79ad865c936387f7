/* A report as JSON, for scripts and for the page. */
#pragma once

#include "verify/report.h"

/* Adds to the root. Either checkpoint may be NULL. */
void rq_report_to_json(rq_json_builder *json, const rq_report *report, const rq_checkpoint *model,
                       const rq_checkpoint *source);
