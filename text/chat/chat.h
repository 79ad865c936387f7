/* The prompt for a conversation with a chat model. */
#pragma once

#include "text/chat/controls.h"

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

typedef struct rq_message {
    const char *role, *content;
} rq_message;

/* The text of transformers' apply_chat_template with add_generation_prompt, for rq_tokenize_prompt
 * without `add_specials`. Control tokens in the messages are marked as text. */
const char *rq_chat_prompt(const rq_chat *chat, const rq_message *messages, size_t count,
                           rq_arena *arena, rq_error *error);

/* The same for a conversation that is over: an object with `messages`, and perhaps `tools` and
 * `documents`. */
const char *rq_chat_transcript(const rq_chat *chat, const cJSON *record, rq_arena *arena,
                               rq_error *error);

/* Any text that goes into a template, marked as for a message of this role. */
const char *rq_chat_escape(const rq_chat *chat, const char *role, const char *text, rq_arena *arena,
                           rq_error *error);
