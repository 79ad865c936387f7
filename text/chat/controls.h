/* The tokens that give a chat prompt its structure, and keeping them as text in a message. */
#pragma once

#include "text/chat/templates.h"
#include "text/tokenizer/settings.h"
#include "text/tokenizer/tokenizer.h"
#include "text/tokenizer/unicode.h"

typedef struct rq_controls {
    const rq_tokenizer *tokenizer; /* NULL takes every text as it is */
    uint8_t *traits;               /* by id */
} rq_controls;

bool rq_controls_find(rq_controls *controls, const rq_tokenizer *tokenizer,
                      const rq_tokenizer_settings *settings, const rq_chat_templates *templates,
                      rq_arena *arena, rq_error *error);

/* The longest token that the text starts with and that an answer cannot hold, or -1. */
int32_t rq_control_at_start(const rq_controls *controls, rq_string text);

/* Puts a mark into each control token of some UTF-8, for rq_tokenize_prompt. Text that has none
 * comes back as it is. An assistant keeps the tokens that it writes itself, such as <think>. */
const char *rq_escape_controls(const rq_controls *controls, const char *role, const char *text,
                               rq_arena *arena, rq_error *error);
