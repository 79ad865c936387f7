/* A list of strings, which an arena holds. */
#pragma once

#include "base/arena.h"

/* Starts zeroed. */
typedef struct rq_names {
    const char **names;
    size_t count;
} rq_names;

/* Adds a copy. */
bool rq_names_add(rq_names *list, rq_arena *arena, const char *name, rq_error *error);
/* Sorts by bytes and drops repeats. Returns the first of those, or NULL. */
const char *rq_names_sort(rq_names *list);
/* In a sorted list. */
bool rq_names_contain(const rq_names *list, const char *name);
