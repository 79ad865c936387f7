/* Dense algebra on the GPU, by cuBLAS in f32. It has no factorization, which is cuSOLVER's, and so
 * no triangle to solve with. */
#pragma once

#include "runtime/cuda/gpu.h"

namespace rq {

rq_algebra cublas_algebra(rq_device *device);

} // namespace rq
