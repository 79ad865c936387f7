/* GOING */
#pragma once

#include "quant/gguf/gguf.h"

typedef rq_gguf_type rq_gguf_packing;
#define rq_gguf_packing_of rq_gguf_type_of
#define rq_gguf_packing_for rq_gguf_type_for_codes
/* For `tensor->encoding.codec == &rq_gguf`, which is now `tensor->encoding.codec->gguf`. */
#define rq_gguf (*(tensor->encoding.codec->gguf ? tensor->encoding.codec : &rq_affine))
