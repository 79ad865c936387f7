/* From the tensors in safetensors files to logical ones: the parts of each quantized weight become
 * one tensor, and a quantization that is not read here is refused. */
#pragma once

#include "formats/checkpoint.h"

/* The checkpoint's tensors are sorted and under their stored names. They become its `stored`. */
bool rq_unpack(rq_checkpoint *checkpoint, rq_error *error);
