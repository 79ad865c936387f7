/* A hash table whose keys are two numbers: the merges, and the edges of the added tokens' trie. */
#pragma once

#include "base/arena.h"

typedef struct rq_pairs {
    struct rq_pair *slots;
    size_t mask;
} rq_pairs;

/* The table never grows: it takes at most `capacity` keys. */
bool rq_pairs_init(rq_pairs *pairs, size_t capacity, rq_arena *arena, rq_error *error);

/* A value is positive, and replaces any that the key had. */
void rq_pairs_set(rq_pairs *pairs, int32_t first, int32_t second, int32_t value);
/* Zero for a key that was never set. */
int32_t rq_pairs_get(const rq_pairs *pairs, int32_t first, int32_t second);

/* The mask of a table of slots that `capacity` keys fill at most half way. */
size_t rq_table_mask(size_t capacity);
