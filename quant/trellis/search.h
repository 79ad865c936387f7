/* Viterbi's search for the rings whose levels lie nearest to some streams' values. It is in
 * integers, so every instruction set and device finds the same rings.
 *
 * A state is a window less its last `bits`, which is what it shares with the one before. A cost has
 * the state's first `bits` in its own lowest, so the least of some costs also says whose it is.
 *
 * A ring has no start. So a first pass runs over RQ_LEAD places on each side of the seam, and the
 * second must begin and end in the state that the best path had there. */
#pragma once

#include <stdalign.h>

#include "quant/trellis/trellis.h"

enum {
    RQ_SEARCHED = 32, /* streams, side by side */
    RQ_LEAD = 24,
    RQ_SPARE_STATES = 16,
    RQ_MISS_SHIFT = 5, /* a miss costs its square, less so many bits */
};

static inline size_t rq_state_count(unsigned bits) {
    return (size_t)1 << (RQ_WINDOW_BITS - bits);
}

/* A larger miss costs no more, so that a path from the pinned state always stays below the cost
 * that all other states start with. */
static inline int rq_largest_miss(unsigned bits) {
    static const uint8_t misses[] = {255, 255, 208, 180, 127};
    return misses[bits - 2];
}

/* Of a target's magnitude. Past the last level, that one must still seem better than the rest. */
static inline float rq_search_limit(const rq_trellis *trellis) {
    const int peak = (trellis->bits < RQ_MAX_TRELLIS_BITS ? 64 : 128) * trellis->fineness;
    const int overshoot = rq_largest_miss(trellis->bits) / 2;
    return (float)(peak + overshoot);
}

/* A value in levels, as the search takes it. NaN becomes the lowest. */
static inline int16_t rq_search_target(const rq_trellis *trellis, float levels) {
    const float limit = rq_search_limit(trellis);
    return (int16_t)rq_nearest_code(levels * (float)trellis->fineness, -limit, limit);
}

typedef struct rq_search {
    alignas(64) int16_t targets[RQ_STREAM][RQ_SEARCHED]; /* by place in the ring */
    uint8_t symbols[RQ_STREAM][RQ_SEARCHED];             /* the first `bits` of each window */
    /* Two costs for each state and stream, and then a choice for each at every place. */
    alignas(64) uint16_t costs[];
} rq_search;

static inline size_t rq_search_bytes(const rq_trellis *trellis) {
    const size_t states = rq_state_count(trellis->bits);
    return sizeof(rq_search) +
           RQ_SEARCHED * ((2 * states + RQ_SPARE_STATES) * sizeof(uint16_t) + states * RQ_STREAM);
}

/* Finds the symbols for the first `count` streams. */
void rq_search_rings(const rq_trellis *trellis, rq_search *search, size_t count, rq_isa isa);

/* Lays out the ring of one of them. */
void rq_store_ring(const rq_trellis *trellis, const rq_search *search, size_t index,
                   uint32_t *words);

/* The kernel takes `lanes` streams one place on. Each array has that many for each state. */
typedef struct rq_search_step {
    const rq_trellis *trellis;
    const int16_t *targets;
    uint16_t *costs;  /* whose least is zero but for its lowest bits, before and after */
    uint16_t *spare;  /* with room for RQ_SPARE_STATES more */
    uint8_t *choices; /* the lowest bits of each are those of the state's best predecessor */
} rq_search_step;

typedef struct rq_search_kernel {
    size_t lanes;
    void (*advance)(const rq_search_step *step);
} rq_search_kernel;

RQ_DECLARE_SIMD(extern const rq_search_kernel, rq_search_kernel);

/* Some whole streams of some rows, in a device's memory. */
typedef struct rq_device_streams {
    const rq_trellis *trellis;
    rq_dense target;  /* rotated; only the matrix's last stream may be short */
    uint16_t *scales; /* by row */
    uint32_t *words;  /* of the first row's first stream */
    size_t row_words;
    uint8_t *choices; /* for `searches` streams, at each place and state */
    size_t searches;
} rq_device_streams;

/* The encoder's work for a device. Each `moves` is NULL, or has the target's shape and stride. */
typedef struct rq_trellis_kernels {
    /* rq_rotate of each row, in place. */
    void (*rotate)(void *device, rq_dense rows, const float *factors);
    /* Adds share · moves to whole rows of the target, and then sets their scales. */
    void (*fit)(void *device, rq_device_streams streams, const float *moves, float share);
    /* Finds the rings for the target less the moves. `errors` is NULL, or gets what those stand for
     * less the target. It may be the moves. */
    void (*round)(void *device, rq_device_streams streams, const float *moves, float *errors);
} rq_trellis_kernels;
