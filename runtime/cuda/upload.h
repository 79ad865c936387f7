/* Tensors on their way to the GPU. */
#pragma once

#include <mutex>

#include "runtime/cuda/kernels/kernels.h"

struct rq_matrix : rq::matrix {
    bool on_host;
};

/* A matrix is kept as a stack of one. */
struct rq_stack : rq_matrix {
    rq_stack *older;
};

namespace rq {

/* What has been loaded. Any number of threads may load at once. */
struct weight_store {
    gpu_arena memory, host_memory = {true};
    std::mutex lock; /* of the rest */
    rq_stack *newest;
    struct channel *idle_channels;
    char warned_of[sizeof(rq_label)];

    const rq_stack *load(const rq_tensor &tensor, bool on_host, const rq_observer *observer,
                         rq_error *error);
    const float *load_vector(const rq_tensor &tensor, rq_error *error);
    bool send_floats(float *to, const float *values, size_t count, rq_error *error);
    void unload();
    void close();
};

} // namespace rq
