/* Command lines, parsed and explained from one table. */
#pragma once

#include <stdio.h>

#include "base/file.h"

/* Exactly one of the targets is set. A table ends with a zeroed option. */
typedef struct cli_option {
    const char *name;
    const char *value; /* its name in the help; NULL for a flag */
    const char *help;
    char letter;
    bool *flag;
    const char **text;
    rq_names *texts; /* for an option that may be repeated */
    uint64_t *count;
    uint64_t *size; /* in bytes, given plain or with a unit */
    double *number;
    double min, max; /* of a count or a number; a max of zero sets no limit */
} cli_option;

/* `tables` ends with NULL. Parsing goes on past the first error, so that --json still counts. */
bool cli_parse(const cli_option *const *tables, int argc, char **argv, rq_names *operands,
               rq_arena *arena, rq_error *error);

void cli_print_options(const cli_option *table);
