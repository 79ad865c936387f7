/* Plain: the tensor as it is stored, in the dtype that the encoding's option names. */
#pragma once

#include "quant/codec.h"

extern const rq_kernels rq_plain_reference;
RQ_DECLARE_SIMD(extern const rq_kernels, rq_plain);
