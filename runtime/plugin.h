/* What the CUDA plug-in exports. It is loaded on demand, so that the tools start without CUDA. */
#pragma once

#include "runtime/placement.h"

#define RQ_PLUGIN_FILE "librequant-cuda.so"
#define RQ_PLUGIN_SYMBOL "rq_cuda_plugin"

/* The two sides share structs that are not public, so they must come from one build. The sizes
 * catch most changes within a version. */
#define RQ_PLUGIN_LAYOUT                                                                       \
    (sizeof(rq_backend) + sizeof(rq_tensor) + sizeof(rq_architecture) + sizeof(rq_batch) +     \
     sizeof(rq_attention) + sizeof(rq_feed_forward) + sizeof(rq_observer) + sizeof(rq_delta) + \
     sizeof(rq_mixture) + sizeof(rq_placement))

/* The first two members never change. */
typedef struct rq_plugin {
    const char *version;
    size_t layout;
    /* Fails, with the reason, where this machine cannot run the back end. */
    const rq_backend *(*find_backend)(rq_error *error);
} rq_plugin;
