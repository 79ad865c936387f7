/* A report as one HTML file that needs nothing else. */
#pragma once

#include "base/output.h"
#include "verify/report.h"

/* The source may be NULL. A failed write surfaces in rq_output_end. */
bool rq_write_page(const rq_output *output, const rq_candidate *candidate,
                   const rq_checkpoint *source, rq_error *error);

/* An rq_mark_test, which holds for the pages of every release. */
bool rq_is_report_page(const char *opening);
