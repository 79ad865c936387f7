/* Showing a batch's projections to its watcher. A step leaves its results unrounded in `inputs`,
 * and the functions here wait for them, bring them to the host and call the watcher. */
#pragma once

#include "runtime/cuda/upload.h"

namespace rq {

/* Only a device that is watched allocates these. */
struct watch_buffers {
    gpu_arena memory, host_memory = {true};
    float *inputs; /* on the device, in padded rows */

    /* On the host, with no padding. */
    float *normed, *last;     /* the inputs of the block's first projections, and of its last */
    float *gathered, *shares; /* of one expert's tokens */
    rq_route *routes;

    /* Does nothing where they are open. */
    bool open(const rq_device &device, rq_error *error);
    void close();
};

/* Each says whether the pass goes on, which without a watcher it does. */

/* `readers` has only those filled in. If it has none, the rows are only kept, for experts. */
bool show_normed(rq_device &device, rq_projection readers);
bool show_last(rq_device &device, const rq_matrix &reader, bool adds_to_stream);
/* The latents within `keys`. */
bool show_latents(rq_device &device, const rq_matrix &reader);
/* Both of each routed expert's, where `inputs` has a row for each route. */
bool show_experts(rq_device &device, const rq_mixture &weights);
bool show_shared_expert(rq_device &device, const rq_feed_forward &weights);

} // namespace rq
