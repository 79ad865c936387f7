#include "text/tokenizer/pairs.h"

struct rq_pair {
    int32_t first, second, value;
};

size_t rq_table_mask(size_t capacity) {
    size_t slots = 2;
    while (slots < 2 * capacity)
        slots *= 2;
    return slots - 1;
}

bool rq_pairs_init(rq_pairs *pairs, size_t capacity, rq_arena *arena, rq_error *error) {
    pairs->mask = rq_table_mask(capacity);
    pairs->slots = rq_arena_alloc(arena, pairs->mask + 1, sizeof *pairs->slots, error);
    return pairs->slots;
}

/* The key's slot, or the empty one where it belongs. */
static struct rq_pair *slot_of(const rq_pairs *pairs, int32_t first, int32_t second) {
    const uint64_t golden_ratio = 0x9E3779B97F4A7C15;
    const uint64_t key = ((uint64_t)first * golden_ratio) ^ (uint64_t)second;
    for (size_t at = key * golden_ratio >> 32;; at++) {
        struct rq_pair *slot = &pairs->slots[at & pairs->mask];
        if (!slot->value || (slot->first == first && slot->second == second))
            return slot;
    }
}

void rq_pairs_set(rq_pairs *pairs, int32_t first, int32_t second, int32_t value) {
    *slot_of(pairs, first, second) = (struct rq_pair){first, second, value};
}

int32_t rq_pairs_get(const rq_pairs *pairs, int32_t first, int32_t second) {
    return slot_of(pairs, first, second)->value;
}
