/* How long a stage has left, from how it has gone so far. */
#pragma once

#include <stdint.h>

/* Starts zeroed, for each stage. */
typedef struct rq_pace {
    double since; /* the first step, which is left out: it also holds the stage's preparations */
    uint64_t first;
} rq_pace;

/* Takes each step as it is made. The result is NaN until enough has been seen to tell. */
double rq_pace_seconds_left(rq_pace *pace, double now, uint64_t done, uint64_t total);
