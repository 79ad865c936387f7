/* How a model marks the reasoning and the tool calls in its replies. */
#pragma once

#include "text/chat/chat.h"

/* Calls stand between an opener and a closer, which may be empty. `call` is a pattern for one of
 * them, in which a space allows any spaces, as do both sides of these:
 *
 *   %c  an object with a name and arguments, or a list of them     %n  the name
 *   %a  the arguments as an object     %p  as Python's keywords    %i  an id, which is passed over
 *   %x  as <parameter=KEY> elements    %k  as <arg_key> pairs      %h  the rest of a short header
 */
typedef struct rq_call_form {
    const char *opener, *call, *closer;
} rq_call_form;

enum { RQ_MAX_CALL_FORMS = 4, RQ_MAX_FRAMES = 4 };

typedef struct rq_call_syntax {
    const char *signs[2]; /* a template that has these uses it */
    rq_call_form forms[RQ_MAX_CALL_FORMS];
    const char *handover; /* NULL, or a token with which the model waits for the results */
    bool may_be_bare;     /* a reply that is nothing but JSON may be calls */
    bool numbers_calls;   /* the model expects ids such as functions.NAME:0 */
    bool tools_in_system; /* the template takes them as text, from a key of the system message */
} rq_call_syntax;

typedef struct rq_reasoning_syntax {
    const char *sign; /* in the template, or a token */
    const char *opener, *closer;
    const char *frames[RQ_MAX_FRAMES]; /* around the content, and no part of it */
} rq_reasoning_syntax;

typedef struct rq_reply_syntax {
    const rq_tokenizer *tokenizer;
    const rq_call_syntax *calls;          /* or NULL */
    const rq_reasoning_syntax *reasoning; /* or NULL */
} rq_reply_syntax;

rq_reply_syntax rq_find_reply_syntax(const rq_chat *chat);

/* Whether any of the model's templates has this text. */
bool rq_chat_mentions(const rq_chat *chat, const char *text);

/* The added token that `text` starts with, or -1. */
int32_t rq_leading_token(const rq_tokenizer *tokenizer, const char *text);
bool rq_is_added_token(const rq_tokenizer *tokenizer, int32_t id);

/* Some templates open the reasoning themselves. */
bool rq_prompt_opens_reasoning(const rq_reply_syntax *syntax, rq_tokens prompt);
