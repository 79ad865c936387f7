/* The reference encoder of every GGUF type that has one: the SIMD kernels' source, in plain C. */
#define RQ_ONE_LANE
#include "quant/gguf/encoder.h"

const rq_kernels rq_gguf_encoder = {
    .decode = rq_gguf_decode, .round = round_span, .encode = encode};
