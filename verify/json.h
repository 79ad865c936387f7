/* A report as JSON, for scripts and for the page. */
#pragma once

#include "verify/report.h"

/* The source may be NULL. */
void rq_report_to_json(rq_json_builder *json, cJSON *parent, const rq_candidate *candidate,
                       const rq_checkpoint *source);
