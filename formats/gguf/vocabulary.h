/* The tokens under "tokenizer.ggml.". */
#pragma once

#include "formats/gguf/model.h"
#include "formats/gguf/pre_tokenizers.h"

typedef struct rq_gguf_vocabulary {
    const char **tokens;
    const double *types; /* NULL where all are normal */
    size_t count;        /* without the padding at the end */
} rq_gguf_vocabulary;

/* A file with no tokens gives an empty one. */
bool rq_gguf_load_vocabulary(rq_gguf_vocabulary *vocabulary, const rq_gguf_model *model,
                             rq_arena *arena, rq_error *error);

/* Whether a token is a control token that one of the patterns matches. */
bool rq_gguf_is_control(const rq_gguf_vocabulary *vocabulary, size_t id,
                        const char *const *patterns);
