/* A tool explained from its option tables: as --help, as a manual page, and to three shells. */
#pragma once

#include "base/options.h"

typedef struct cli_example {
    const char *purpose, *command;
} cli_example;

typedef struct cli_help {
    const char *name, *operands, *summary;
    const cli_example *examples;    /* ends with an empty one */
    const rq_option *const *tables; /* ends with NULL */
} cli_help;

/* The summary, and then the encodings that can be written. It lasts until the next call. */
const char *cli_summary_with_encodings(const char *summary);

/* `form` is "text", "man", "bash", "zsh" or "fish". */
bool cli_print_help(const cli_help *help, const char *form, rq_error *error);
