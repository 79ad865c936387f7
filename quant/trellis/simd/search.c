/* One place of the search, with a stream in each lane.
 *
 * Windows that share their middle bits have only sixteen levels among them, since those go by the
 * exclusive or of the first and last nibbles. So their 256 branches need no look-up. */
#include "quant/trellis/search.h"

#include "base/simd/unrolling.h"
#include "base/simd/vector.h"

enum { MIDDLES = 1 << (RQ_LAST_NIBBLE - 4), LEVELS = 256, TILE = 4 };

/* By level, from the lowest that a byte holds. */
INLINE void find_misses(unsigned bits, const rq_search_step *step, vs *misses) {
    const int peak = bits < RQ_MAX_TRELLIS_BITS ? LEVELS / 4 : LEVELS / 2;
    const vs largest = vs_splat((uint16_t)rq_largest_miss(bits));
    vs targets;
    memcpy(&targets, step->targets, sizeof targets);
    for (int level = -peak; level < peak; level++) {
        const vs above = targets - vs_splat((uint16_t)(level * step->trellis->fineness));
        const vs miss = vs_min(vs_min(above, -above), largest);
        misses[level + LEVELS / 2] = miss * miss >> RQ_MISS_SHIFT << bits;
    }
}

/* The states that one middle reaches are a power of two apart. Gaps keep them out of one another's
 * sets in the cache. */
INLINE size_t spaced(unsigned bits, size_t state) {
    return state + (state << bits >> RQ_LAST_NIBBLE);
}

/* Otherwise GCC puts off the comparisons, and keeps the sums on the stack. */
INLINE vs pinned(vs x) {
#ifdef __AVX512F__
    __asm__ volatile("" : "+v"(x));
#endif
    return x;
}

/* Above four bits, a state is reached through windows with several middles. */
INLINE void take_branches(unsigned bits, size_t middle, const vs misses[16],
                          const vs *restrict from, vs *restrict to) {
    const size_t together = bits < 4 ? 1U << bits : 16, states = rq_state_count(bits);
    const bool is_first = (middle << 4) % (1U << bits) == 0;
    from += (middle << 4) % states;
    to += middle << 4 >> bits;
    UNROLLED (tile, 16 / TILE)
        UNROLLED (group, 16 / together) {
            vs best[TILE];
            UNROLLED (i, together)
                UNROLLED (t, TILE) {
                    const size_t first = group * together + i, last = tile * TILE + t;
                    const vs cost = vs_add_saturating(
                        from[(last << RQ_LAST_NIBBLE | first) % states], misses[first ^ last]);
                    best[t] = pinned(i ? vs_min(best[t], cost) : cost);
                }
            UNROLLED (t, TILE) {
                const size_t window = (tile * TILE + t) << RQ_LAST_NIBBLE | group * together;
                vs *reached = &to[spaced(bits, window >> bits)];
                *reached = is_first ? best[t] : vs_min(best[t], *reached);
            }
        }
}

INLINE void settle(unsigned bits, const rq_search_step *step) {
    const size_t states = rq_state_count(bits);
    const uint16_t symbols = (uint16_t)((1U << bits) - 1);
    const vs *reached = (const vs *)step->spare;
    vs *costs = (vs *)step->costs, least[4] = {reached[0], reached[0], reached[0], reached[0]};
    uint8_t *choices = step->choices;
    for (size_t state = 0; state < states; state += 4)
        UNROLLED (i, 4)
            least[i] = vs_min(least[i], reached[spaced(bits, state) + i]);
    const vs floor = vs_min(vs_min(least[0], least[1]), vs_min(least[2], least[3])) | symbols;
    for (size_t first = 0; first < states; first += symbols + 1U)
        UNROLLED (i, symbols + 1U) {
            const vs cost = reached[spaced(bits, first + i)];
            vs_store_low_bytes(choices + (first + i) * SHORT_LANES, cost);
            costs[first + i] = (cost | symbols) - floor + (uint16_t)i;
        }
}

INLINE void advance_by(unsigned bits, const rq_search_step *step) {
    vs by_level[LEVELS];
    find_misses(bits, step, by_level);
    for (unsigned middle = 0; middle < MIDDLES; middle++) {
        vs misses[16];
        UNROLLED (ends, 16)
            misses[ends] =
                by_level[rq_window_level(step->trellis, middle << 4 | (unsigned)ends) + LEVELS / 2];
        take_branches(bits, middle, misses, (const vs *)step->costs, (vs *)step->spare);
    }
    settle(bits, step);
}

static void advance(const rq_search_step *step) {
    switch (step->trellis->bits) {
    case 2:
        advance_by(2, step);
        break;
    case 3:
        advance_by(3, step);
        break;
    case 4:
        advance_by(4, step);
        break;
    case 5:
        advance_by(5, step);
        break;
    default:
        advance_by(6, step);
    }
}

const rq_search_kernel RQ_SIMD(rq_search_kernel) = {SHORT_LANES, advance};
