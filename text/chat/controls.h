/* The tokens that give a chat prompt its structure, and keeping them as text in a message. */
#pragma once

#include "text/chat/jinja/render.h"
#include "text/chat/templates.h"
#include "text/tokenizer/settings.h"
#include "text/tokenizer/tokenizer.h"
#include "text/tokenizer/unicode.h"

/* Who wrote a byte of a prompt. Each may write fewer tokens than the one before. */
typedef enum rq_text_origin { RQ_FROM_TEMPLATE, RQ_FROM_ANSWER, RQ_FROM_OTHER } rq_text_origin;

typedef struct rq_controls {
    const rq_tokenizer *tokenizer; /* NULL takes every text as it is */
    uint8_t *traits;               /* by id */
} rq_controls;

bool rq_controls_find(rq_controls *controls, const rq_tokenizer *tokenizer,
                      const rq_tokenizer_settings *settings, const rq_chat_templates *templates,
                      rq_arena *arena, rq_error *error);

/* Puts a mark into each control token of some UTF-8, for rq_tokenize_prompt. Text that has none
 * comes back as it is. An assistant keeps the tokens that it writes itself, such as <think>. */
const char *rq_escape_controls(const rq_controls *controls, rq_text_origin origin, const char *text,
                               rq_arena *arena, rq_error *error);

/* A template can make a control token of text that had none, as by taking a word out of it. This
 * marks each one of which any byte comes from someone who may not write it. */
bool rq_escape_made_controls(const rq_controls *controls, rq_traced_text printed, rq_arena *arena,
                             rq_string *text, rq_error *error);
