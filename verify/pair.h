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

/* The sum over tokens of |stream − source|² / |source|². Each token counts alike, since a window's
 * first can be hundreds of times as long as the rest. */
static inline double rq_relative_error(const float *source, const float *stream, size_t tokens,
                                       size_t hidden) {
    const rq_isa isa = rq_isa_best();
    double sum = 0;
    for (size_t t = 0; t < tokens; t++) {
        rq_stats stats = {0};
        rq_measure(&stats, source + t * hidden, stream + t * hidden, 1, hidden, isa);
        sum += stats.signal ? stats.noise / stats.signal : stats.noise != 0;
    }
    return sum;
}
