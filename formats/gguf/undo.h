/* Views that give a GGUF tensor the values and the order that Hugging Face has. */
#pragma once

#include "formats/gguf/conventions.h"
#include "formats/tensor.h"

/* Starts zeroed but for the first two. */
typedef struct rq_gguf_undoer {
    const rq_gguf_sizes *sizes;
    rq_arena *arena;
    struct rq_known_order *orders; /* shared by all layers */
} rq_gguf_undoer;

/* Whether the metadata has the sizes that undoing these changes needs. */
bool rq_gguf_can_undo(const rq_gguf_undoer *undoer, unsigned changes);
bool rq_gguf_undo(rq_gguf_undoer *undoer, rq_tensor *tensor, unsigned changes, rq_error *error);
