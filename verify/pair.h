/* Two streamed models with the same layers. */
#pragma once

#include "runtime/corpus.h"
#include "runtime/streaming.h"
#include "verify/report.h"

typedef struct rq_pair {
    rq_report *report;
    rq_streamer *source; /* on the reference */
    rq_streamer *model;  /* on the back end that is measured */
    rq_streamer *floats; /* the model on the reference, which may be `model` itself */
    const rq_observer *observer;
} rq_pair;
