/* Two streamed models with the same layers. */
#pragma once

#include "runtime/corpus.h"
#include "verify/report.h"

typedef struct rq_pair {
    rq_report *report;
    rq_model *source; /* on the reference */
    rq_model *model;  /* on the back end that is measured */
    rq_model *floats; /* the model on the reference, which may be `model` itself */
    const rq_observer *observer;
} rq_pair;
