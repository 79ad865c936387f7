/* Jinja, set up as transformers sets it up. */
#pragma once

#include "base/json.h"
#include "text/tokenizer/unicode.h"

typedef struct rq_traced_text {
    rq_string text;
    const uint8_t *origins; /* of each byte; zero is the template */
} rq_traced_text;

/* `variables` is an object whose numbers are raw items, and all input is valid UTF-8. The text has
 * a zero after it. An error names the line, unless the template itself raised it: that one is
 * RQ_BAD_USAGE.
 *
 * An item's `valueint` is the origin of its string, or of its keys. Whatever the template makes of
 * a character has that character's origin. */
bool rq_jinja_render(const char *source, const cJSON *variables, rq_arena *arena,
                     rq_traced_text *printed, rq_error *error);
