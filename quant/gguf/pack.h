/* The GGUF types that we write: those with one f16 scale, and perhaps an offset, for a block. */
#pragma once

#include "quant/gguf/gguf.h"

typedef struct rq_gguf_packing {
    unsigned id;
    unsigned levels; /* without an offset, the middle one stands for zero */
    void (*pack)(const uint8_t *restrict codes, rq_grid grid, uint8_t *restrict bytes);
} rq_gguf_packing;

/* The smallest with this many levels whose blocks divide `run` values, or NULL. */
const rq_gguf_packing *rq_gguf_packing_for(unsigned levels, bool centred, size_t run);
const rq_gguf_packing *rq_gguf_packing_of(unsigned id);
