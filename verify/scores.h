/* Sums up the predictions of a text. */
#pragma once

#include "verify/passes.h"
#include "verify/tokens.h"

/* Fills in the figures, the histogram and the worst positions of `report->model`. Standard errors
 * take the positions as independent. */
bool rq_score(rq_report *report, const rq_scored_positions *scored, const rq_text *text,
              rq_error *error);
