/* Progress that follows work, for stages whose time is not in the bytes that they read. Observers
 * still hear of bytes: the stage's total, times the share of the work that is done.
 *
 * Work is counted in multiply-adds of a large product in f32, or what takes as long. */
#pragma once

#include "base/observer.h"
#include "formats/tensor.h"
#include "runtime/forward.h"

typedef struct rq_effort {
    rq_progress progress;
    double total, done;
    uint64_t told; /* bytes */
    pthread_mutex_t lock;
} rq_effort;

rq_effort rq_effort_begin(const rq_observer *observer, const char *stage, uint64_t bytes,
                          double work);
/* Safe on any number of threads. Each ends with rq_proceed, and only the last reaches the total. */
bool rq_effort_add(rq_effort *effort, double work, rq_error *error);
bool rq_effort_end(rq_effort *effort, rq_error *error);

/* Of encoding a tensor, and of loading one. */
double rq_encoding_work(const rq_tensor *tensor);
double rq_loading_work(const rq_tensor *tensor);
/* What an encoding adds to the first, for each value: a trellis's search, or nothing. */
double rq_searching_work(rq_encoding encoding);

/* Of one token in some of a layer's blocks, on average over a window. */
double rq_token_work(const rq_architecture *a, size_t layer, rq_blocks blocks, size_t window);
