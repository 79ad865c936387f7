/* The threads that help a caller with its loops.
 *
 * Each calling thread has helpers of its own, which start with its first loop and end with it. A
 * loop's steps are claimed, never dealt: it is over when they are done, whoever did them, so a
 * helper that the system has given no core holds nothing up. */
#pragma once

#include <stdbool.h>
#include <stddef.h>

/* How many threads the caller's next loop may have. Inside a loop, or a parallel region of the
 * host's, that is one. */
size_t rq_threads(void);

/* Sets that number for the calling thread, and returns what it was set to before. Zero is the
 * default: OMP_NUM_THREADS, or else the processors that the process may use, within its quota. */
size_t rq_set_threads(size_t count);

/* In a step: which of the loop's threads takes it, below the rq_threads() before the loop. */
size_t rq_thread_index(void);

typedef void rq_step(void *context, size_t index);

/* Steps start in order. With `in_runs` a thread claims many that follow one another, and fewer
 * toward the end; otherwise it claims one at a time. */
void rq_share_steps(size_t count, bool in_runs, rq_step *step, void *context);
