/* What touches a cache is launched for each of a batch's segments. */
#pragma once

#include "runtime/cuda/linear.h"

namespace rq {

/* A segment's cache, and which rows of the batch it has. */
struct segment_rows {
    const rq_cache &cache;
    int first, count;

    float *of(float *rows, size_t cols) const {
        return rows + first * padded(int(cols));
    }
};

template <class Visitor> void each_segment(const rq_device &device, Visitor visit) {
    if (!device.batch)
        return visit(segment_rows{*device.lone, 0, 1});
    int first = 0;
    for (const rq_segment *segment = device.batch->segments; first < token_count(device);
         first += int(segment++->count))
        if (segment->count)
            visit(segment_rows{*segment->cache, first, int(segment->count)});
}

} // namespace rq
