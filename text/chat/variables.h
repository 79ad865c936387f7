/* A conversation as a template sees it. */
#pragma once

#include "text/chat/controls.h"
#include "text/chat/conversation.h"

/* The keys that a message may have its reasoning under, the usual one first. They end with NULL. */
extern const char *const rq_reasoning_names[];

/* A copy in which control tokens are marked as text, with what transformers adds: the tokenizer's
 * named tokens, defaults, and the other names of a model's reasoning. Its items have their origins,
 * for rq_jinja_render. Free it with cJSON_Delete. */
cJSON *rq_chat_variables(const rq_conversation *conversation, const rq_controls *controls,
                         const rq_tokenizer_settings *settings, rq_error *error);
