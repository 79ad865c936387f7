/* Named settings, parsed from text by one table for a tool and for the public API. */
#pragma once

#include "base/file.h"

enum { RQ_MAX_THREADS = 1024 };

/* Exactly one of the targets is set. A table ends with a zeroed option. */
typedef struct rq_option {
    const char *name;
    const char *value; /* its name in the help; NULL for a flag */
    const char *help;
    char letter;
    const char *choices; /* for a shell to offer, with spaces between them */
    bool *flag;
    const char **text;
    rq_names *texts; /* for an option that may be repeated */
    uint64_t *count;
    uint64_t *size; /* in bytes, given plain or with a unit */
    double *number;
    double min, max; /* of a count or a number; a max of zero sets no limit */
} rq_option;

/* Returned by value, so that a function can aim a table at its caller's variables. */
typedef struct rq_options {
    rq_option rows[32];
} rq_options;

void rq_options_add(rq_options *options, rq_option option);

/* Parses `text` into the option's target. A flag ignores it. */
bool rq_option_store(const rq_option *option, const char *text, rq_arena *arena, rq_error *error);
