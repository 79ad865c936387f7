/* Latent attention's steps on either side of its scores. */
#pragma once

#include "runtime/cuda/linear.h"

namespace rq {

/* Leaves `queries` and `keys` in the space of the cache, not yet turned. */
void enter_latent(rq_device &device, const rq_attention &attention);
/* From the heads' results, which have replaced `queries`, to the output projection's inputs. */
void leave_latent(rq_device &device, const rq_attention &attention);

} // namespace rq
