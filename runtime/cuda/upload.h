/* Tensors on their way to the GPU. */
#pragma once

#include <mutex>

#include "runtime/cuda/kernels/kernels.h"

extern "C" {
#include "runtime/backend.h"
}

struct rq_matrix : rq::matrix {
    rq_matrix *older;
};

namespace rq {

/* What has been loaded. Starts zeroed. Any number of threads may load at once. */
struct weight_store {
    gpu_arena memory;
    std::mutex lock; /* of the rest */
    rq_matrix *newest;
    struct channel *idle_channels;
    char warned_of[sizeof(rq_label)];

    const rq_matrix *load_matrix(const rq_tensor &tensor, const rq_observer *observer,
                                 rq_error *error);
    const float *load_vector(const rq_tensor &tensor, rq_error *error);
    /* For floats that are no tensor. */
    const float *load_floats(gpu_arena &arena, const float *values, size_t count,
                             const char *purpose, rq_error *error);
    void unload();
    void close();
};

} // namespace rq
