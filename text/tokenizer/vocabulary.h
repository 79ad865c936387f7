/* The tokens, by id and by spelling. */
#pragma once

#include "text/tokenizer/spelling.h"

typedef struct rq_token {
    rq_string spelling; /* NULL data for an id that is not in use */
    rq_string bytes;
    bool is_declared; /* as an added token, so that it is cut out of a text whole */
    bool is_added;    /* declared, and not one of the model's own */
    bool is_special, single_word, lstrip, rstrip, normalized; /* the options of a declared one */
} rq_token;

typedef struct rq_vocabulary {
    rq_alphabet alphabet;
    rq_token *tokens;
    size_t id_limit;
    size_t count; /* of the ids in use */
    const rq_token **slots;
    size_t mask;
} rq_vocabulary;

/* Reads the model's "vocab", and leaves room for `added` more tokens. */
bool rq_vocabulary_load(rq_vocabulary *vocabulary, const cJSON *vocab, rq_alphabet alphabet,
                        size_t added, rq_arena *arena, rq_error *error);

/* Gives `content` the next id unless it has one. The library does so whatever the file says. */
bool rq_vocabulary_add(rq_vocabulary *vocabulary, rq_string content, int32_t *id, rq_arena *arena,
                       rq_error *error);

/* Each returns -1 where there is no such token. The second passes over added tokens. */
int32_t rq_vocabulary_find(const rq_vocabulary *vocabulary, rq_string spelling);
int32_t rq_vocabulary_find_in_model(const rq_vocabulary *vocabulary, rq_string spelling);

/* Whether it is spelt like <s> or [INST], rather than like a word. */
bool rq_token_is_markup(const rq_token *token);

/* Whether it stands for nothing but spaces. */
bool rq_token_is_spaces(const rq_token *token);

/* NULL for an id that is not in use. */
const rq_token *rq_vocabulary_token(const rq_vocabulary *vocabulary, int64_t id);
