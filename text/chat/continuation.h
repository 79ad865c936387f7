/* A prompt that stops within its last message, for the model to go on from there. A tag is put
 * after that message's text, and what the template prints is cut at the tag. */
#pragma once

#include "base/json.h"
#include "text/tokenizer/unicode.h"

/* `variables` are from rq_chat_variables, and `field` is a key of their last message. `begun` gets
 * its text, which the template has to print as it is. */
bool rq_tag_continuation(cJSON *variables, const char *field, rq_string *begun, rq_arena *arena,
                         rq_error *error);
/* Leaves a start of the text, with a zero after it. */
bool rq_cut_continuation(rq_string *text, rq_string begun, rq_arena *arena, rq_error *error);
