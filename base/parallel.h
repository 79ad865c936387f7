/* Loops on all threads. A loop inside another's step runs on that step's thread. */
#pragma once

#include "base/error.h"
#include "base/threads.h"

/* For many short steps, which cannot fail. A thread takes runs of them, and so of memory. */
static inline void rq_parallel_each(size_t count, rq_step *step, void *context) {
    rq_share_steps(count, true, step, context);
}

typedef bool rq_task(void *context, size_t index, rq_error *error);

/* Stops early on a failure, and reports the one with the lowest index, as one thread would. */
bool rq_parallel_for(size_t count, rq_task *task, void *context, rq_error *error);

/* The same, but each task is followed on its thread by `in_turn`, and those run one at a time, in
 * the order of the indices. */
bool rq_parallel_ordered(size_t count, rq_task *task, rq_task *in_turn, void *context,
                         rq_error *error);
