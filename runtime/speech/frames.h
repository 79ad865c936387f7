/* What a speech model reads and writes: at each position, a token and a code of each codebook. */
#pragma once

#include "runtime/speech/tower.h"

/* A semantic token stands for the first code. Any other token's codes are 0. */
typedef struct rq_frame {
    int32_t token, codes[RQ_MAX_CODEBOOKS];
} rq_frame;

/* Starts zeroed. */
typedef struct rq_frames {
    rq_frame *items;
    size_t count;
} rq_frames;

static inline bool rq_frames_add(rq_frames *frames, rq_frame frame, rq_arena *arena,
                                 rq_error *error) {
    frames->items = rq_arena_grow(arena, frames->items, frames->count, sizeof frame, error);
    if (frames->items)
        frames->items[frames->count++] = frame;
    return frames->items;
}
