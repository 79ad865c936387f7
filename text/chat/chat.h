/* The prompt for a conversation with a chat model. */
#pragma once

#include "text/chat/controls.h"
#include "text/chat/conversation.h"

/* Never changes once open, so any number of threads may share one. */
typedef struct rq_chat {
    rq_arena arena;
    const char *path;
    rq_chat_templates templates; /* there may be none */
    rq_tokenizer_settings settings;
    rq_controls controls;
} rq_chat;

/* The tokenizer must outlive the chat. Without one, messages are taken as they are. Close it even
 * after a failure. */
bool rq_chat_open(rq_chat *chat, const rq_side_source *files, const rq_tokenizer *tokenizer,
                  rq_error *error);
/* Takes one that is zeroed. */
void rq_chat_close(rq_chat *chat);

/* The text of transformers' apply_chat_template, for rq_tokenize_prompt without `add_specials`.
 * Control tokens in the messages and the variables are marked as text. */
bool rq_chat_render(const rq_chat *chat, const rq_conversation *conversation, rq_arena *arena,
                    rq_string *text, rq_error *error);
