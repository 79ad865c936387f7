/* A checkpoint's tensors, under the parts that they play in the forward pass. */
#pragma once

#include "formats/checkpoint.h"
#include "runtime/backend.h"

typedef struct rq_layer {
    rq_attention attention;
    rq_feed_forward feed_forward;
} rq_layer;

typedef struct rq_weights {
    const rq_matrix *embedding, *head;
    const float *norm;
    rq_layer *layers;
    uint64_t bytes_per_token; /* as stored: all but an embedding that is not also the head */
    uint64_t loaded_bytes;
    double load_seconds;

    struct rq_slot *slots;
    size_t slot_count;
} rq_weights;

/* Finds each tensor and checks its shape, reading none. `weights` must not move afterwards. */
bool rq_weights_bind(rq_weights *weights, const rq_checkpoint *checkpoint,
                     const rq_architecture *architecture, rq_arena *arena, rq_error *error);

/* Another format's codes go to one of our encodings where no value changes, so that they run on a
 * packed kernel. Otherwise the back end takes the tensor as it is. */
const rq_matrix *rq_load_matrix(const rq_backend *backend, rq_device *device,
                                const rq_tensor *tensor, rq_error *error);

bool rq_weights_load(rq_weights *weights, const rq_backend *backend, rq_device *device,
                     const rq_observer *observer, rq_error *error);
