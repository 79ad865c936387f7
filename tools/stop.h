/* Ctrl-C and SIGTERM. Every tool's work may be cut off at any instant. */
#pragma once

#include "base/output.h"

/* From now on they end the process at once, as they would have, but with this advice. */
void cli_advise_on_stop(const char *tool, const char *advice, bool as_json);

/* A stop also removes what there is of this output, until the next call. It may be NULL. */
void cli_discard_on_stop(const rq_output *output);
void cli_discard_both_on_stop(const rq_output *first, const rq_output *second);
