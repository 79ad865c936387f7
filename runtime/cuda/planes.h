/* GGUF's blocks, parted into the planes that the kernels load. */
#pragma once

extern "C" {
#include "quant/gguf/gguf.h"
#include "runtime/gpu_layout.h"
}

namespace rq {

/* Writes the band's rows of each part, with no padding. */
void part_into_planes(const rq_band &band, const rq_gpu_blocks &layout, void *const *parts);

} // namespace rq
