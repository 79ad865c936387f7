/* One thread runs the model for all requests. Each text has a slot, which is a sequence, for as
 * long as it is being written, and every step is one batch of all the slots that are in use. */
#pragma once

#include <semaphore.h>

#include "base/observer.h"
#include "serve/task.h"

typedef struct rq_scheduler rq_scheduler;

/* The tasks of one request. Its owner sets the first three fields. */
typedef struct rq_task_group {
    rq_text_task *tasks;
    size_t count;
    bool wants_each_token; /* or else it is woken only when a task ends */

    atomic_bool has_failed; /* set after `failure`, which is RQ_CANCELLED if the scheduler stops */
    rq_error failure;
    sem_t news;
    size_t started, running;
    struct rq_task_group *next;
} rq_task_group;

/* Opens as many of the `slots` as fit, and warns if that is not all. At most `queue` requests wait
 * for one. */
rq_scheduler *rq_scheduler_open(rq_model *model, size_t slots, size_t queue,
                                const rq_observer *observer, rq_error *error);
/* Fails every group, and any that comes later. */
void rq_scheduler_stop(rq_scheduler *scheduler);
/* Takes NULL. All groups have been withdrawn. */
void rq_scheduler_close(rq_scheduler *scheduler);

/* False if the queue is full. Otherwise the group has to be withdrawn, however it ends. */
bool rq_scheduler_submit(rq_scheduler *scheduler, rq_task_group *group);
/* Frees its slots, which takes at most one step. */
void rq_scheduler_withdraw(rq_scheduler *scheduler, rq_task_group *group);

/* Returns when the group may have news, or after that long. */
void rq_await_news(rq_task_group *group, double seconds);

typedef struct rq_scheduler_load {
    size_t slots, busy, waiting;
} rq_scheduler_load;

rq_scheduler_load rq_scheduler_load_of(rq_scheduler *scheduler);
