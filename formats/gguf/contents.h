/* A GGUF checkpoint as its files store it, and which logical tensors the reader made of that. */
#pragma once

#include "formats/gguf/model.h"
#include "formats/gguf/shards.h"

typedef struct rq_gguf_stored {
    const rq_tensor *tensor;
    /* In the order of their rows. There is none for a scale that the reader has multiplied in. */
    const rq_tensor *logical[RQ_GGUF_MAX_PIECES];
    size_t count;
    bool is_scaled; /* by such a scale, so their values are not its own */
} rq_gguf_stored;

typedef struct rq_gguf_contents {
    const rq_gguf_model *model;
    rq_gguf_stored *tensors; /* in the files' order */
    size_t count;
} rq_gguf_contents;

/* Whether a checkpoint is a GGUF with nothing merged into it. */
bool rq_is_plain_gguf(const rq_checkpoint *checkpoint);

/* For such a checkpoint. */
bool rq_gguf_list_contents(rq_gguf_contents *contents, const rq_checkpoint *checkpoint,
                           rq_arena *arena, rq_error *error);
