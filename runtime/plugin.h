/* What the library and the CUDA plug-in give each other. The plug-in is loaded on demand, so that
 * the tools start without CUDA. */
#pragma once

#include "base/text.h"
#include "model/rope.h"
#include "quant/trellis/search.h"
#include "runtime/gpu_layout.h"
#include "runtime/placement.h"

#define RQ_PLUGIN_FILE "librequant-cuda.so"
#define RQ_PLUGIN_SYMBOL "rq_cuda_plugin"

/* The plug-in calls these through a table. The shared library does not export them, and a copy of
 * its own would not do, since codecs are told apart by their addresses. */
/* clang-format off */
#define RQ_LENT_TO_PLUGIN(X)                                                                   \
    X(decode) X(decode_tensor) X(encoding_label) X(gpu_accepts) X(gpu_buffers_for)             \
    X(gpu_encoding_for) X(gpu_matrix_for) X(gpu_place_caches) X(gpu_vector_bytes) X(isa_best)  \
    X(rope_turns) X(shape_count) X(shape_label) X(size_label) X(stream_tensor) X(warn)
/* clang-format on */

#define RQ_LENT_MEMBER(name) __typeof__(rq_##name) *name;
typedef struct rq_library {
    RQ_LENT_TO_PLUGIN(RQ_LENT_MEMBER)
} rq_library;

extern const rq_library rq_this_library;

/* The two sides share structs that are not public, so they must come from one build. The sizes
 * catch most changes within a version. */
#define RQ_PLUGIN_LAYOUT                                                                       \
    (sizeof(rq_backend) + sizeof(rq_tensor) + sizeof(rq_architecture) + sizeof(rq_batch) +     \
     sizeof(rq_attention) + sizeof(rq_feed_forward) + sizeof(rq_observer) + sizeof(rq_delta) + \
     sizeof(rq_mixture) + sizeof(rq_placement) + sizeof(rq_algebra) + sizeof(rq_library) +     \
     sizeof(rq_gpu_matrix) + sizeof(rq_grid_kernels) + sizeof(rq_grid_rows) +                  \
     sizeof(rq_device_streams))

/* The first two members never change. */
typedef struct rq_plugin {
    const char *version;
    size_t layout;
    /* Fails, with the reason, where this machine cannot run the back end. */
    const rq_backend *(*find_backend)(const rq_library *library, rq_error *error);
} rq_plugin;
