/* A source, and the models that run beside it. All have the same layers. */
#pragma once

#include "runtime/streaming.h"
#include "verify/report.h"

typedef struct rq_lane {
    rq_report *report;     /* the source has none */
    rq_streamer *measured; /* takes the texts */
    rq_streamer *probed;   /* on the host, and it may be `measured`; NULL where nothing is ranked */
    rq_streamer *in_f32; /* where `measured` has bf16 products, for a head that cannot bear them */
} rq_lane;

typedef struct rq_lanes {
    rq_lane *all; /* the source's is the first */
    size_t count;
    const rq_observer *observer;
} rq_lanes;
