/* Many shell patterns, indexed so that a name is tried only against those that it may match. */
#pragma once

#include "base/arena.h"

typedef struct rq_globs {
    const char *const *patterns;
    struct rq_glob_key *keys; /* for each pattern, a text that its matches contain; sorted */
    size_t count;
} rq_globs;

/* The patterns must outlive it. */
bool rq_globs_index(rq_globs *globs, const char *const *patterns, size_t count, rq_arena *arena,
                    rq_error *error);

/* Calls `found` for each pattern that matches the whole name, in any order, and perhaps again. */
void rq_globs_match(const rq_globs *globs, const char *name,
                    void (*found)(void *context, size_t pattern), void *context);
