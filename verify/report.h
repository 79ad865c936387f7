/* What the checks found. A check that finds a fault still succeeds: it records a failure here. */
#pragma once

#include "base/arena.h"
#include "base/text.h"
#include "quant/stats.h"

typedef struct rq_failure {
    const char *check;         /* "hash", "min-sqnr" and so on */
    const char *file, *tensor; /* either may be NULL */
    bool measured;             /* whether the next two mean anything */
    double value, limit;
    const char *message;
} rq_failure;

typedef struct rq_tensor_error {
    const rq_tensor *tensor;
    rq_stats stats;
} rq_tensor_error;

typedef struct rq_kernel_error {
    rq_label name;
    double error, tolerance; /* the worst tensor's squared error, over its squared values */
} rq_kernel_error;

/* Starts zeroed. Release it with rq_arena_free. */
typedef struct rq_report {
    rq_arena arena;
    size_t file_count; /* whose hashes were checked */
    rq_failure *failures;
    size_t failure_count;
    rq_tensor_error *tensors;
    size_t tensor_count;
    rq_kernel_error *kernels;
    size_t kernel_count;
} rq_report;

/* Safe on any number of threads. The failure's strings must outlive the report. */
RQ_PRINTF(4)
bool rq_report_failure(rq_report *report, rq_failure failure, rq_error *error, const char *format,
                       ...);

/* Puts the failures in an order that does not depend on which thread found them. */
void rq_report_sort(rq_report *report);
