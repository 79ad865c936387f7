/* Ctrl-C and SIGTERM, for a tool whose work may be cut off at any instant. */
#pragma once

#include <stdbool.h>

/* From now on they end the process at once, as they would have, but with this advice. */
void cli_advise_on_stop(const char *tool, const char *advice, bool as_json);
