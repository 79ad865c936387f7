/* XXH3-64, the hash of every file and tensor part. */
#pragma once

#include <xxhash.h>
#ifdef RQ_HAVE_XXH_DISPATCH
#include <xxh_x86dispatch.h> /* redirects the calls to the widest vectors that the CPU has */
#endif

#include "base/error.h"

/* A state that is ready for XXH3_64bits_update. Free it with XXH3_freeState. */
static inline XXH3_state_t *rq_hash_begin(rq_error *error) {
    XXH3_state_t *state = XXH3_createState();
    if (state)
        XXH3_64bits_reset(state);
    else
        rq_fail_memory(error);
    return state;
}
