/* A loop on all threads whose steps can fail. */
#pragma once

#include "base/error.h"

typedef bool rq_task(void *context, size_t index, rq_error *error);

/* Stops early on a failure, and reports the one with the lowest index, as one thread would. */
bool rq_parallel_for(size_t count, rq_task *task, void *context, rq_error *error);
