/* How much of a Hessian is chance: each window of the text is held against the others, on a sample
 * of the columns. What two columns share in one window and not in the rest will not hold on other
 * text either. */
#pragma once

#include "base/arena.h"

typedef struct rq_spread {
    size_t size, sampled, windows;
    float *columns;         /* of some inputs */
    float *gram;            /* of one window */
    double *sums, *squares; /* of those, over the windows */
} rq_spread;

bool rq_spread_begin(rq_spread *spread, size_t size, rq_arena *arena, rq_error *error);

/* One window's inputs, as [count, size]. */
void rq_spread_add(rq_spread *spread, const float *inputs, size_t count);

/* The mean variance of the correlation between two columns, each of whose energies is averaged
 * with `floor`. It is 0 for a single window. */
double rq_spread_variance(const rq_spread *spread, float floor);
