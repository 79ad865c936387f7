/* Values as models write them: JSON, Python's literals, and objects whose keys have no quotes and
 * whose strings stand between <|"|> tokens. */
#pragma once

#include "base/json.h"
#include "text/tokenizer/tokenizer.h"

/* A place in a text that ends with a zero. */
typedef struct rq_cursor {
    const char *at;
    size_t depth;
    /* All NULL, or the reply's start, its rq_reply_text.token_starts, and the model's tokenizer. */
    const char *start, *token_starts;
    const rq_tokenizer *tokenizer;
} rq_cursor;

void rq_skip_spaces(rq_cursor *cursor);
/* Moves past any spaces, and then past `text` if it is next. */
bool rq_take(rq_cursor *cursor, const char *text);

/* Each is NULL where there is none, or no memory. Numbers keep their spelling, as raw items. */
cJSON *rq_take_literal(rq_cursor *cursor);
/* The members of an object as far as `closer`, which is not taken. `sign` follows each key. */
cJSON *rq_take_members(rq_cursor *cursor, const char *sign, char closer);
/* Any text, as it is, up to `closer`, which is taken. Where the model has a token for that, its
 * letters spelt out are part of the text. */
cJSON *rq_take_text(rq_cursor *cursor, const char *closer);
