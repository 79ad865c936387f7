/* A report as one HTML file that needs nothing else. */
#pragma once

#include "base/json.h"
#include "base/output.h"

/* Finishes the document, which the page's script draws. A failed write surfaces in rq_output_end.
 */
bool rq_write_page(const rq_output *output, rq_json_builder *json, rq_error *error);

/* An rq_mark_test, which holds for the pages of every release. */
bool rq_is_report_page(const char *opening);
