/* A file of results. It replaces only an earlier one, only once it is complete, and takes that
 * one's mode, owner and group. A link to it stays a link. */
#pragma once

#include <limits.h>
#include <stdio.h>

#include "base/error.h"

/* Ends the name of the hidden file that becomes the result. */
#define RQ_DRAFT_SUFFIX ".requant-draft"

enum { RQ_OPENING_BYTES = 512 };

/* Whether we wrote a file that starts so. Zeros fill the opening up, and one follows it. */
typedef bool rq_mark_test(const char *opening);
/* Passes any file, for a caller that has decided for itself. */
rq_mark_test rq_any_opening;

/* Starts zeroed. */
typedef struct rq_output {
    FILE *file;
    const char *path;
    rq_mark_test *is_ours;
    char target[PATH_MAX];    /* where the path's links lead */
    char temporary[PATH_MAX]; /* empty for a pipe, a device or an open descriptor */
} rq_output;

/* Refuses a file that is write-protected, or that is neither empty nor ours. */
bool rq_output_create(rq_output *output, const char *path, rq_mark_test *is_ours, rq_error *error);

/* Keeps the file if `ok` and every write succeeded, and returns whether it did. An output that was
 * never begun is left alone. */
bool rq_output_end(rq_output *output, bool ok, rq_error *error);

/* False too for what is no regular file, or cannot be read. */
bool rq_has_mark(const char *path, rq_mark_test *is_ours);
