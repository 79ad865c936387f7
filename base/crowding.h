/* How many threads short loops can use beside other work.
 *
 * The system takes a core away for milliseconds at a time, and a loop waits that long for a thread
 * that has claimed steps. Where loops are shorter than that, a thread that shares its core costs
 * more than it gives. It shows in the caller's own clock, which stops whether the caller waits for
 * a core or sleeps for a helper. So threads stand aside while that clock falls behind, and try
 * again at growing intervals. */
#pragma once

#include <stddef.h>

/* Seconds on the wall's clock, and on the calling thread's. */
typedef struct rq_clocks {
    double wall, running;
} rq_clocks;

/* Starts zeroed. */
typedef struct rq_crowding {
    size_t aside;           /* threads */
    double patience, retry; /* how long they stay aside; until when */
    double last_end;        /* of a loop */
    rq_clocks mark, spent;  /* as last read; in the loops since the last verdict */
    size_t loops;
} rq_crowding;

/* These two go around each loop. The first returns how many of the threads should take part. */
size_t rq_crowding_begin(rq_crowding *crowding, size_t threads);
void rq_crowding_end(rq_crowding *crowding, size_t threads);

/* Moves threads aside or back, on what has been `spent` by `now`. */
void rq_crowding_judge(rq_crowding *crowding, size_t threads, double now);
