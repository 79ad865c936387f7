/* Command lines, parsed by tables of options. */
#pragma once

#include "base/options.h"

/* `tables` ends with NULL. Parsing goes on past the first error, so that --json still counts. */
bool cli_parse(const rq_option *const *tables, int argc, char **argv, rq_names *operands,
               rq_arena *arena, rq_error *error);
