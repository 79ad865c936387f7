/* Allocations that are freed together, so that error paths have one thing to release. */
#pragma once

#include "base/error.h"

/* Starts zeroed. Not for two threads at once. */
typedef struct rq_arena {
    struct rq_allocation *newest;
} rq_arena;

/* Zeroed memory for `count` items. */
void *rq_arena_alloc(rq_arena *arena, size_t count, size_t size, rq_error *error);

/* The same for bulk data: aligned to a cache line, and touched only when it is first used. */
void *rq_arena_buffer(rq_arena *arena, size_t count, size_t size, rq_error *error);

char *rq_arena_strdup(rq_arena *arena, const char *text, rq_error *error);
RQ_PRINTF(3) char *rq_arena_printf(rq_arena *arena, rq_error *error, const char *format, ...);

/* Returns `items`, or a larger copy, with room for one more after the `count` that it holds.
 * The array must have grown from NULL through this function alone. */
void *rq_arena_grow(rq_arena *arena, void *items, size_t count, size_t size, rq_error *error);

/* Leaves the arena empty and usable. */
void rq_arena_free(rq_arena *arena);
