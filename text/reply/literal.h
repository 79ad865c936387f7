/* Values as models write them: JSON, Python's literals, and objects whose keys have no quotes and
 * whose strings stand between <|"|> tokens. */
#pragma once

#include "base/json.h"

/* A place in a text that ends with a zero. */
typedef struct rq_cursor {
    const char *at;
    size_t depth;
} rq_cursor;

void rq_skip_spaces(rq_cursor *cursor);
/* Moves past any spaces, and then past `text` if it is next. */
bool rq_take(rq_cursor *cursor, const char *text);

/* Each is NULL where there is none, or no memory. Numbers keep their spelling, as raw items. */
cJSON *rq_take_literal(rq_cursor *cursor);
/* The members of an object as far as `closer`, which is not taken. `sign` follows each key. */
cJSON *rq_take_members(rq_cursor *cursor, const char *sign, char closer);
/* Any text, as it is, up to `closer`, which is taken. */
cJSON *rq_take_text(rq_cursor *cursor, const char *closer);
