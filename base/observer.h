/* How a long job reports to its caller, since the library never prints. */
#pragma once

#include "base/error.h"

/* Either function may be NULL. They may be called on any thread, but never on two at once. */
typedef struct rq_observer {
    void (*progress)(void *context, const char *stage, uint64_t bytes_done, uint64_t bytes_total);
    void (*warning)(void *context, const char *message);
    void *context;
} rq_observer;

typedef struct rq_progress {
    const rq_observer *observer;
    const char *stage;
    uint64_t total, done;
} rq_progress;

rq_progress rq_progress_begin(const rq_observer *observer, const char *stage, uint64_t total);
/* Safe on any number of threads. */
void rq_progress_add(rq_progress *progress, uint64_t bytes);

RQ_PRINTF(2) void rq_warn(const rq_observer *observer, const char *format, ...);

/* Seconds on a clock that never goes back. */
double rq_now(void);
