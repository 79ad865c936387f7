#include "base/pace.h"

#include <math.h>

/* A stage may start with small steps that are unlike the rest, so its pace counts after this share
 * of it. Where even that takes long, whatever has been seen must do. */
static const double telling_share = 0.02, least_seconds = 0.5, most_seconds = 60;

double rq_pace_seconds_left(rq_pace *pace, double now, uint64_t done, uint64_t total) {
    if (!pace->first)
        *pace = (rq_pace){now, done};
    const double seconds = now - pace->since, seen = (double)(done - pace->first);
    if (!seen || seconds < least_seconds ||
        (seen < telling_share * (double)total && seconds < most_seconds))
        return NAN;
    return seconds * (double)(total - done) / seen;
}
