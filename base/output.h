/* A file of results, which replaces an earlier one only once it is complete. */
#pragma once

#include <limits.h>
#include <stdio.h>

#include "base/error.h"

/* Starts zeroed. */
typedef struct rq_output {
    FILE *file;
    const char *path;
    char temporary[PATH_MAX]; /* empty where the path is a link, a pipe or a device */
} rq_output;

/* Refuses to replace a file that is not empty and does not start with `opening`, as results of
 * this kind do: it may be one of the inputs. */
bool rq_output_begin(rq_output *output, const char *path, const char *opening, rq_error *error);

/* Keeps the file if `ok` and every write succeeded, and returns whether it did. An output that was
 * never begun is left alone. */
bool rq_output_end(rq_output *output, bool ok, rq_error *error);
