/* How a long job reports to its caller, since the library never prints. */
#pragma once

#include <pthread.h>

#include "base/error.h"

/* Each function may be NULL. They may be called on any thread, and the first on one at a time. */
typedef struct rq_observer {
    void (*progress)(void *context, const char *stage, uint64_t bytes_done, uint64_t bytes_total);
    void (*warning)(void *context, const char *message);
    void (*note)(void *context, const char *message);
    bool (*cancelled)(void *context); /* once it is true, it stays so */
    void *context;
} rq_observer;

typedef struct rq_progress {
    const rq_observer *observer;
    const char *stage;
    uint64_t total, done;
    pthread_mutex_t lock; /* its own, so that one job's callback cannot hold up another job */
} rq_progress;

rq_progress rq_progress_begin(const rq_observer *observer, const char *stage, uint64_t total);
/* Safe on any number of threads. It ends with rq_proceed. */
bool rq_progress_add(rq_progress *progress, uint64_t bytes, rq_error *error);

/* Fails with RQ_CANCELLED if the caller has asked for that. */
bool rq_proceed(const rq_observer *observer, rq_error *error);

RQ_PRINTF(2) void rq_warn(const rq_observer *observer, const char *format, ...);
/* What is good to know, and needs no action. */
RQ_PRINTF(2) void rq_note(const rq_observer *observer, const char *format, ...);

/* Seconds on a clock that never goes back. */
double rq_now(void);
