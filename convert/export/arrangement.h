/* How the rows and columns of the source's matrices lie in a target's tensor. Calibration works in
 * the source's order, so its results go the same way, and what was written comes back from it. */
#pragma once

#include "formats/tensor.h"

enum { RQ_MAX_FUSED = 3 };

typedef struct rq_arrangement {
    /* The source's tensors, whose rows follow one another. There are none in one that the target
     * adds. */
    const rq_tensor *sources[RQ_MAX_FUSED];
    size_t count;
    /* Each is NULL, or says where each row of that source, or each column, comes from. */
    const uint32_t *rows[RQ_MAX_FUSED], *columns;
    size_t run; /* of columns that stay together */
} rq_arrangement;

/* `matrices` has one of the shape of each source. The first becomes a view of them all. */
bool rq_arrange(const rq_arrangement *arrangement, rq_tensor *matrices, rq_arena *arena,
                rq_error *error);

/* The reverse: makes the target's tensor a view of one source's share, under that one's name. */
bool rq_unarrange(const rq_arrangement *arrangement, size_t source, rq_tensor *tensor,
                  rq_arena *arena, rq_error *error);
