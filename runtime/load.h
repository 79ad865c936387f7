/* Putting bound tensors on a device. */
#pragma once

#include "runtime/weights.h"

/* Another format's codes go to one of our encodings where no value changes, so that they run on a
 * packed kernel. Otherwise the back end takes the tensor as it is. */
const rq_matrix *rq_load_matrix(const rq_backend *backend, rq_device *device,
                                const rq_tensor *tensor, rq_error *error);

/* What a matrix that is loaded so takes up its room in. */
rq_encoding rq_resident_encoding(rq_storage *storage, rq_encoding encoding);

/* On all threads. `arena` must last as long as what is loaded. `observer` may be NULL. */
bool rq_load_slots(const rq_slot *slots, size_t count, const rq_backend *backend, rq_device *device,
                   const rq_observer *observer, rq_arena *arena, rq_error *error);
