/* A chat template reduced to the fixed texts that it puts around plain messages. They are found by
 * running it, so any template has them that treats each turn alike, whatever its family. */
#pragma once

#include "text/chat/chat.h"

typedef struct rq_chat_form {
    const char *opening;  /* before the first user's message, with any default system prompt */
    const char *reply;    /* between a user's message and an earlier reply */
    const char *next;     /* between that and the next user's message */
    const char *question; /* after the last, to ask for a reply */

    /* In place of `opening` where there is a system prompt, these two go around it. */
    const char *before_system, *after_system;
    /* NULL, or the prompt goes with the last user's message, and this takes the place of `next`. */
    const char *before_late_system;

    bool is_dated; /* the texts may hold today's date */
} rq_chat_form;

/* Leaves `opening` NULL, and says why, where no form gives the template's own prompts. */
bool rq_find_chat_form(rq_chat_form *form, const rq_chat *chat, rq_error *why_not, rq_arena *arena,
                       rq_error *error);
