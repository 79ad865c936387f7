/* What a tokenizer holds: load.c fills it in, and tokenizer.c runs it. */
#pragma once

#include "text/tokenizer/added.h"
#include "text/tokenizer/merges.h"
#include "text/tokenizer/split.h"

struct rq_tokenizer {
    rq_arena arena;
    rq_vocabulary vocabulary;
    int32_t bos, eos;

    /* The stages, in the order that a text meets them. */
    rq_added added;
    rq_normalizer normalizer;
    rq_splitter splitter;
    rq_merges merges;
    rq_tokens prefix, suffix;
    bool strips_space; /* from the start of a decoded text */
};

/* Appends to ids that have grown in `arena` from none. */
bool rq_tokens_append(rq_tokens *tokens, const int32_t *ids, size_t count, rq_arena *arena,
                      rq_error *error);

bool rq_tokens_start_with(rq_tokens tokens, rq_tokens prefix);
