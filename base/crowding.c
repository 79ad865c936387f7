#include "base/crowding.h"

#include <math.h>
#include <time.h>

#include "base/arith.h"
#include "base/observer.h"

/* In seconds. A trial spans a few of the scheduler's slices, and a long loop about one. */
static const double reading_interval = 1e-3, trial = 24e-3, long_loop = 2e-3, most_patience = 0.5;

/* A thread that shares a core runs for about half of the time. */
static const double least_running = 0.75;

static rq_clocks read_clocks(void) {
    struct timespec running;
    clock_gettime(CLOCK_THREAD_CPUTIME_ID, &running);
    return (rq_clocks){rq_now(), (double)running.tv_sec + (double)running.tv_nsec * 1e-9};
}

size_t rq_crowding_begin(rq_crowding *crowding, size_t threads) {
    /* In a pause between loops, the caller may have slept for reasons of its own. */
    if (rq_now() - crowding->last_end > reading_interval)
        crowding->mark = read_clocks();
    return threads - crowding->aside;
}

/* The thread's clock costs a system call, so it is not read for every loop. */
void rq_crowding_end(rq_crowding *crowding, size_t threads) {
    crowding->loops++;
    if ((crowding->last_end = rq_now()) - crowding->mark.wall < reading_interval)
        return;
    const rq_clocks now = read_clocks();
    crowding->spent.wall += now.wall - crowding->mark.wall;
    crowding->spent.running += now.running - crowding->mark.running;
    crowding->mark = now;
    if (crowding->spent.wall >= trial)
        rq_crowding_judge(crowding, threads, now.wall);
}

void rq_crowding_judge(rq_crowding *crowding, size_t threads, double now) {
    const rq_clocks spent = crowding->spent;
    const size_t step = rq_ceil_div(threads - crowding->aside, 8);
    const bool stalled = spent.running < least_running * spent.wall &&
                         spent.running < long_loop * (double)crowding->loops;
    if (stalled && crowding->aside + 1 < threads) {
        crowding->aside += step;
        crowding->retry = now + crowding->patience;
        crowding->patience = fmin(4 * crowding->patience + trial, most_patience);
    } else if (!crowding->aside) {
        crowding->patience /= 2;
    } else if (now >= crowding->retry) {
        crowding->aside -= rq_min(step, crowding->aside);
    }
    crowding->spent = (rq_clocks){0};
    crowding->loops = 0;
}
