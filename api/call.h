/* What a public function needs around the work itself: options from text, the caller's callback as
 * an observer, and a result that the caller owns. */
#pragma once

#include "base/json.h"
#include "base/observer.h"
#include "base/options.h"
#include "base/warnings.h"

/* `words` is NULL, or ends with it. The targets point into the words. */
bool rq_options_parse(const rq_options *table, const char *const *words, rq_arena *arena,
                      rq_error *error);

/* The options that every tool has. */
typedef struct rq_hardware {
    const char *device;
    uint64_t threads;
} rq_hardware;

/* Parses the table's options and the hardware's. */
bool rq_hardware_parse(rq_hardware *hardware, bool takes_device, rq_options table,
                       const char *const *words, rq_arena *arena, rq_error *error);

typedef struct rq_call {
    rq_observer observer;
    rq_warnings warnings; /* until rq_call_end */
    rq_callback *callback;
    void *context;
    pthread_mutex_t lock;
    const char *stage;
    uint64_t done, total;
    double last_called;
    bool cancelled;
    size_t callers_threads;
} rq_call;

/* Until rq_call_end, this thread's parallel regions have `threads`, unless that is zero. The call
 * must not move. */
void rq_call_begin(rq_call *call, uint64_t threads, rq_callback *callback, void *context);
void rq_call_end(rq_call *call);

/* A copy with a zero after it, for rq_free. */
void *rq_hand_over(const void *data, size_t size, rq_error *error);
/* The same for a document, which it frees. */
char *rq_hand_over_json(rq_json_builder *json, rq_error *error);
