/* A loop on all threads whose results are taken in order. A thread whose result is early leaves it
 * in a place and goes on, so that one slow step does not hold up the others. */
#pragma once

#include "base/error.h"

/* Thread t has the places from t times this. */
enum { RQ_PLACES_A_THREAD = 3 };

typedef bool rq_placed_task(void *context, size_t index, size_t place, rq_error *error);

/* `make` leaves each index's result in a place. `take` gets those one at a time, in the order of
 * the indices, on any thread. It stops early on a failure, as rq_parallel_for does. */
bool rq_parallel_with_backlog(size_t count, rq_placed_task *make, rq_placed_task *take,
                              void *context, rq_error *error);
