/* A thread's reusable buffer, aligned to a cache line. */
#pragma once

#include <stdlib.h>

#include "base/arith.h"
#include "base/error.h"

/* Starts zeroed. Release it with free(data). */
typedef struct rq_scratch {
    void *data;
    size_t size;
} rq_scratch;

/* The contents do not survive growth. */
static inline bool rq_scratch_reserve(rq_scratch *scratch, size_t size, rq_error *error) {
    if (scratch->data && size <= scratch->size)
        return true;
    free(scratch->data);
    scratch->size = rq_round_up(size + 1, 64);
    scratch->data = aligned_alloc(64, scratch->size);
    return scratch->data || rq_fail(error, "out of memory: %zu bytes needed", size);
}
