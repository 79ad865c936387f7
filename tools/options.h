/* Command lines, parsed and explained from one table. */
#pragma once

#include <stdio.h>

#include "base/options.h"

/* `tables` ends with NULL. Parsing goes on past the first error, so that --json still counts. */
bool cli_parse(const rq_option *const *tables, int argc, char **argv, rq_names *operands,
               rq_arena *arena, rq_error *error);

void cli_print_options(const rq_option *table);
