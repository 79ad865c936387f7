/* A chat model is always prompted through its template, whose tokens a plain text never shows it.
 * So calibration sets some of that text in the template's frame. */
#pragma once

#include "text/tokenizer/tokenizer.h"

/* Rewrites every third window of each text as a conversation, and drops what no longer fits it.
 * It leaves them all alone if one has a conversation, or if the model has no usable template. */
bool rq_frame_as_chat(const rq_tokens *texts, size_t count, size_t window,
                      const rq_side_source *files, const rq_tokenizer *tokenizer, rq_error *error);
