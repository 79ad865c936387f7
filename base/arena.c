#include "base/arena.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/arith.h"

enum { CACHE_LINE = 64 };

struct rq_allocation {
    _Alignas(max_align_t) struct rq_allocation *older;
};

/* One calloc each, so that sanitizers see every allocation's end. */
static void *allocate(rq_arena *arena, size_t count, size_t size, size_t slack, rq_error *error) {
    uint64_t bytes;
    struct rq_allocation *allocation = NULL;
    if (rq_checked_mul(count, size, &bytes) && bytes < PTRDIFF_MAX / 2)
        allocation = calloc(1, sizeof *allocation + bytes + slack);
    if (!allocation) {
        rq_fail(error, "out of memory: %.0f bytes needed", (double)count * (double)size);
        return NULL;
    }
    allocation->older = arena->newest;
    arena->newest = allocation;
    return allocation + 1;
}

void *rq_arena_alloc(rq_arena *arena, size_t count, size_t size, rq_error *error) {
    return allocate(arena, count, size, 0, error);
}

static uint8_t *align_up(uint8_t *pointer, size_t alignment) {
    return pointer + (-(uintptr_t)pointer & (alignment - 1));
}

void *rq_arena_buffer(rq_arena *arena, size_t count, size_t size, rq_error *error) {
    uint8_t *memory = allocate(arena, count, size, CACHE_LINE, error);
    return memory ? align_up(memory, CACHE_LINE) : NULL;
}

char *rq_arena_strdup(rq_arena *arena, const char *text, rq_error *error) {
    const size_t size = strlen(text) + 1;
    char *copy = rq_arena_alloc(arena, size, 1, error);
    return copy ? memcpy(copy, text, size) : NULL;
}

char *rq_arena_printf(rq_arena *arena, rq_error *error, const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    const size_t size = (size_t)vsnprintf(NULL, 0, format, arguments) + 1;
    va_end(arguments);

    char *text = rq_arena_alloc(arena, size, 1, error);
    if (text) {
        va_start(arguments, format);
        vsnprintf(text, size, format, arguments);
        va_end(arguments);
    }
    return text;
}

void *rq_arena_grow(rq_arena *arena, void *items, size_t count, size_t size, rq_error *error) {
    /* Capacity is the next power of two, so it needs no field of its own. */
    if (count & (count - 1))
        return items;
    void *larger = rq_arena_alloc(arena, rq_max(2 * count, 1), size, error);
    if (larger && count)
        memcpy(larger, items, count * size);
    return larger;
}

void rq_arena_free(rq_arena *arena) {
    /* The arena may itself lie in one of its allocations. */
    struct rq_allocation *allocation = arena->newest;
    arena->newest = NULL;
    while (allocation) {
        struct rq_allocation *older = allocation->older;
        free(allocation);
        allocation = older;
    }
}
