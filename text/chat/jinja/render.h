/* Jinja, set up as transformers sets it up. */
#pragma once

#include "base/json.h"
#include "text/tokenizer/unicode.h"

/* `variables` is an object whose numbers are raw items, and all input is valid UTF-8. The text has
 * a zero after it. An error names the line, unless the template itself raised it: that one is
 * RQ_BAD_USAGE. */
bool rq_jinja_render(const char *source, const cJSON *variables, rq_arena *arena, rq_string *text,
                     rq_error *error);
