/* XXH3's loop over a long input. libxxhash takes its stripes one by one, at half the speed of these
 * kernels, which take a block at a time. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "base/isa.h"

enum {
    RQ_STRIPE_WORDS = 8,
    RQ_STRIPE_BYTES = 8 * RQ_STRIPE_WORDS,
    RQ_BLOCK_STRIPES = 16,
    RQ_SCRAMBLE_KEY = 8 * RQ_BLOCK_STRIPES, /* where it starts in the secret */
};
#define RQ_SCRAMBLE_FACTOR 0x9E3779B1U

/* Stripe i of a block has its key at byte 8 · i. */
extern const uint8_t rq_xxh3_secret[RQ_SCRAMBLE_KEY + RQ_STRIPE_BYTES];

/* Adds stripes to the sums, and scrambles those after each block. `first` counts the stripes that
 * they already hold. */
typedef void rq_stripes_kernel(uint64_t sums[RQ_STRIPE_WORDS], const uint8_t *data, uint64_t first,
                               size_t count);
RQ_DECLARE_SIMD(rq_stripes_kernel, rq_add_stripes);
