/* Dense algebra on the GPU, in f32. It needs only cuBLAS: cuSOLVER, with the libraries that it
 * loads, would be a large dependency for one factorization. */
#pragma once

#include "runtime/cuda/gpu.h"

namespace rq {

rq_algebra cublas_algebra(rq_device *device);

} // namespace rq
