/* XXH3-64 with seed 0, of bytes that come in pieces. */
#pragma once

#include "base/stripes.h"

enum { RQ_HELD_BYTES = 4 * RQ_STRIPE_BYTES }; /* XXH3 treats inputs of up to 240 in other ways */

/* Starts zeroed. */
typedef struct rq_hasher {
    rq_isa isa;
    uint64_t stripes; /* in the sums */
    uint64_t sums[RQ_STRIPE_WORDS];
    /* The last of those stripes, and then the bytes that wait, since the input's end has its own
     * key. */
    uint8_t bytes[RQ_STRIPE_BYTES + RQ_HELD_BYTES];
    size_t held;
} rq_hasher;

void rq_hasher_add(rq_hasher *hasher, const void *data, size_t size);
uint64_t rq_hasher_digest(const rq_hasher *hasher);

/* XXH3_64bits, but quicker for more than a few kilobytes. */
uint64_t rq_hash_bytes(const void *data, size_t size);
