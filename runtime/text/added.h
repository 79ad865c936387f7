/* Added tokens, which are cut out of a text before anything else splits it. */
#pragma once

#include "runtime/text/pairs.h"
#include "runtime/text/vocabulary.h"

/* A token is sought either in the text as given, or in what normalization makes of the rest. */
typedef enum rq_text_form { RQ_TEXT_AS_GIVEN, RQ_TEXT_NORMALIZED } rq_text_form;

/* A trie with one root for each form, so that a search costs the same for any number of tokens. */
typedef struct rq_added {
    rq_pairs edges; /* from a node and a byte to a node */
    const struct rq_added_token **token_at;
    int32_t node_count;
} rq_added;

/* Reads "added_tokens", which may be NULL, and gives the vocabulary those that it lacks. */
bool rq_added_load(rq_added *added, const cJSON *list, const rq_normalizer *normalizer,
                   rq_vocabulary *vocabulary, rq_arena *arena, rq_error *error);

/* One pass over a text. The last two members start at zero. */
typedef struct rq_added_search {
    const rq_added *added;
    rq_text_form form;
    rq_string text;
    size_t searched, taken;
} rq_added_search;

/* Finds the next token and the text before it. Where none is left, returns -1 and the rest. */
int32_t rq_added_next(rq_added_search *search, rq_string *before);
