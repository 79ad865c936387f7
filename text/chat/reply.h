/* What a model wrote, as the content of a message for later turns. */
#pragma once

#include "text/chat/chat.h"

/* Some models open their answer with control tokens, after reasoning in a channel of its own. A
 * message would hold those as text, so this returns what follows them, and else the whole reply. */
const char *rq_reply_content(const rq_chat *chat, const char *reply, rq_arena *arena,
                             rq_error *error);
