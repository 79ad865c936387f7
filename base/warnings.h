/* The warnings of a job, kept for its JSON result. */
#pragma once

#include <pthread.h>

#include "base/json.h"
#include "base/name_list.h"

typedef struct rq_warnings {
    pthread_mutex_t lock;
    rq_arena arena;
    rq_names messages;
    bool failed; /* one was lost for lack of memory */
} rq_warnings;

static inline rq_warnings rq_no_warnings(void) {
    return (rq_warnings){.lock = PTHREAD_MUTEX_INITIALIZER};
}

/* Safe on any number of threads. */
void rq_warnings_add(rq_warnings *warnings, const char *message);

/* Adds `warnings[]` to the document's root. */
void rq_warnings_to_json(const rq_warnings *warnings, rq_json_builder *json);

void rq_warnings_free(rq_warnings *warnings);
