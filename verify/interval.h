/* How sure the difference between two models' mean KL on a text is. */
#pragma once

#include "verify/report.h"

enum { RQ_FEW_WINDOWS = 8 }; /* below this, an interval is wide */

typedef struct rq_interval {
    double value, low, high; /* the bounds are NaN where there are too few windows */
} rq_interval;

/* Of the second's mean less the first's, at 95%, from the same windows of both. */
rq_interval rq_paired_interval(const rq_window_error *first, const rq_window_error *second,
                               size_t count);

static inline bool rq_tells_apart(rq_interval difference) {
    return difference.low > 0 || difference.high < 0;
}
