/* Added tokens, which are cut out of a text before anything else splits it. */
#pragma once

#include "text/tokenizer/pairs.h"
#include "text/tokenizer/vocabulary.h"

/* Inside a token's spelling, or right after it, this keeps the token from being found. These are
 * two of the code points that Unicode leaves to a program's own use. */
#define RQ_TEXT_MARK "\uFDD0\uFDD1"

/* A token is sought either in the text as given, or in what normalization makes of the rest. The
 * last form has the tokens of both, as they are spelt. */
typedef enum rq_text_form { RQ_TEXT_AS_GIVEN, RQ_TEXT_NORMALIZED, RQ_TEXT_SPELT } rq_text_form;

/* A trie with one root for each form, so that a search costs the same for any number of tokens. */
typedef struct rq_added {
    const rq_vocabulary *vocabulary;
    rq_pairs edges; /* from a node and a byte to a node */
    const rq_token **token_at;
    int32_t node_count;
    bool splits_specials; /* so that they are never found */
} rq_added;

/* Takes the vocabulary's declared tokens. It must outlive the trie. */
bool rq_added_index(rq_added *added, const rq_vocabulary *vocabulary,
                    const rq_normalizer *normalizer, rq_arena *arena, rq_error *error);

/* A walk over the tokens that a text starts with. `node` starts as a form, and `size` at zero. */
typedef struct rq_added_walk {
    rq_string text;
    int32_t node;
    size_t size; /* of the last token found */
} rq_added_walk;

/* The next longer one, or NULL. */
const rq_token *rq_added_step(const rq_added *added, rq_added_walk *walk);

/* One pass over a text. The last two members start at zero. */
typedef struct rq_added_search {
    const rq_added *added;
    rq_text_form form;
    rq_string text;
    bool heeds_marks;
    size_t searched, taken;
} rq_added_search;

/* Finds the next token and the text before it. Where none is left, returns -1 and the rest. */
int32_t rq_added_next(rq_added_search *search, rq_string *before);
