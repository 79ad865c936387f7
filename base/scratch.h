/* A thread's reusable buffer, aligned to a cache line. */
#pragma once

#include <stdlib.h>

#include "base/arith.h"
#include "base/error.h"

/* Starts zeroed. */
typedef struct rq_scratch {
    void *data;
    size_t size;
    void *allocation;
} rq_scratch;

static inline void rq_scratch_free(rq_scratch *scratch) {
    free(scratch->allocation);
}

/* The contents do not survive growth. It aligns by hand, since aligned_alloc leaves glibc's heap in
 * pieces: with 32 threads, a merge then takes twice the memory. */
static inline bool rq_scratch_reserve(rq_scratch *scratch, size_t size, rq_error *error) {
    enum { LINE = 64 };
    if (scratch->data && size <= scratch->size)
        return true;
    rq_scratch_free(scratch);
    scratch->size = rq_round_up(size + 1, LINE);
    char *start = (char *)malloc(scratch->size + LINE - 1);
    scratch->allocation = start;
    scratch->data = start ? start + -(uintptr_t)start % LINE : NULL;
    return start || rq_fail(error, "out of memory: %zu bytes needed", size);
}
