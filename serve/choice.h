/* A task's tokens as text: cut at a stop string, and parted into content, reasoning and calls. */
#pragma once

#include "serve/request.h"
#include "text/reply/reader.h"

typedef struct rq_choice {
    const rq_api_request *request;
    rq_text_task *task;
    rq_reply_reader reader;
    size_t taken;              /* the place after the last token that the text has */
    const char *finish_reason; /* NULL until it is over */

    rq_growing_text text, token_starts;
    size_t echoed;  /* the bytes that are the prompt's */
    size_t settled; /* those that no later token can change */
} rq_choice;

rq_choice rq_choice_of(const rq_api_request *request, size_t index);
/* Takes in what the task has gained. */
bool rq_choice_advance(rq_choice *choice, rq_error *error);
void rq_choice_free(rq_choice *choice);

/* What the token at a place adds to the text, before any stop string cuts it. */
rq_string rq_choice_bytes(const rq_choice *choice, size_t place);
/* Whether it is the one that ended the reply. */
bool rq_choice_ends_at(const rq_choice *choice, size_t place);
