/* The tokens under "tokenizer.ggml.". */
#pragma once

#include "formats/gguf/model.h"
#include "formats/gguf/pre_tokenizers.h"

typedef struct rq_gguf_vocabulary {
    const char **tokens;
    double *types; /* NULL where all are normal */
    size_t count;  /* without the padding at the end */
} rq_gguf_vocabulary;

const rq_gguf_value *rq_gguf_tokenizer_key(const rq_gguf_model *model, const char *rest);

/* Whether the tokens are in SentencePiece's alphabet, and whether scores then stand for merges. */
bool rq_gguf_has_pieces(const rq_gguf_model *model);
bool rq_gguf_has_scored_pieces(const rq_gguf_model *model);

/* An array with a number for each token, or NULL if it is absent. */
bool rq_gguf_load_by_token(double **numbers, const rq_gguf_model *model, const char *name,
                           rq_arena *arena, rq_error *error);

/* A file with no tokens gives an empty one. */
bool rq_gguf_load_vocabulary(rq_gguf_vocabulary *vocabulary, const rq_gguf_model *model,
                             rq_arena *arena, rq_error *error);

double rq_gguf_type_of_token(const rq_gguf_vocabulary *vocabulary, size_t id);
bool rq_gguf_is_added(const rq_gguf_vocabulary *vocabulary, size_t id);

/* NULL where no token has the role, such as "bos". */
const char *rq_gguf_token_for(const rq_gguf_model *model, const rq_gguf_vocabulary *vocabulary,
                              const char *role);

/* Whether a token is a control token that one of the patterns matches. */
bool rq_gguf_is_control(const rq_gguf_vocabulary *vocabulary, size_t id,
                        const char *const *patterns);
