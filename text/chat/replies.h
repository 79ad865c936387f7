/* Which tokens of a conversation the assistant wrote. */
#pragma once

#include "text/chat/chat.h"

/* The conversation is a record's. Of its first `count` tokens, sets `is_prompt` for each that
 * lies outside the assistant's turns, and for none if the assistant never replies. A turn starts
 * where the prompt for it ends, and includes the token that closes it. */
bool rq_mark_prompts(const rq_chat *chat, const rq_conversation *conversation, size_t count,
                     bool *is_prompt, rq_error *error);
