/* The added tokens that a tokenizer's files declare, which go into its vocabulary. */
#pragma once

#include "text/tokenizer/settings.h"
#include "text/tokenizer/vocabulary.h"

typedef struct rq_declarations {
    const cJSON *listed; /* tokenizer.json's "added_tokens", or NULL */
    const rq_tokenizer_settings *settings;
    const rq_side_source *files;
} rq_declarations;

/* No more than so many are new to the vocabulary. */
size_t rq_count_declared(const rq_declarations *declarations);

/* Adds them in transformers' order. An error names the file. */
bool rq_add_declared(const rq_declarations *declarations, rq_vocabulary *vocabulary,
                     rq_arena *arena, rq_error *error);
