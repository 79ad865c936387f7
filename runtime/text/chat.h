/* The prompt for a conversation with a chat model. */
#pragma once

#include "runtime/text/tokenizer.h"

typedef struct rq_message {
    const char *role, *content;
} rq_message;

/* The text of transformers' apply_chat_template with add_generation_prompt, to be tokenized
 * without `add_specials`. Sets `*prompt` to NULL, and succeeds, where the model has no template. */
bool rq_chat_prompt(const rq_side_source *files, const rq_tokenizer *tokenizer,
                    const rq_message *messages, size_t count, rq_arena *arena, const char **prompt,
                    rq_error *error);

/* The template's own text, or NULL. */
bool rq_chat_template(const rq_side_source *files, rq_arena *arena, const char **source,
                      rq_error *error);
