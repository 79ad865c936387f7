/* One text that a request wants, and what the model has made of it so far. */
#pragma once

#include <stdatomic.h>

#include "runtime/sequence.h"

enum { RQ_MAX_ALTERNATIVES = 20 };

typedef struct rq_scored_token {
    int32_t id;
    float logprob;
} rq_scored_token;

typedef struct rq_text_task {
    rq_request request;      /* its `max_tokens` fits the context */
    size_t hidden;           /* tokens that the tokenizer put before the prompt's text */
    size_t first_scored;     /* the place in the text of the first token with scores; at least 1 */
    size_t alternatives;     /* how many of the likeliest tokens follow each token's own score */
    rq_scored_token *scores; /* NULL unless they are wanted */
    atomic_bool is_dropped;  /* its owner wants no more of it */

    /* The scheduler fills in all that belongs to a token before it raises `count`, and sets `end`
     * last of all. A token that ends the text is counted. */
    int32_t *reply;
    _Atomic size_t count;
    _Atomic rq_end end;
    size_t reused;
    const rq_sequence *sequence;
    size_t scored;
} rq_text_task;

/* Makes room for the reply, and for its scores if `first_scored` is set. */
bool rq_task_allocate(rq_text_task *task, rq_arena *arena, rq_error *error);

bool rq_task_start(rq_text_task *task, rq_sequence *sequence, rq_error *error);
/* After a step: passes on the sequence's new token. */
void rq_task_collect(rq_text_task *task);

/* The token at a place in the prompt and then the reply. */
int32_t rq_task_token(const rq_text_task *task, size_t place);
/* Its own score and then the alternatives, or NULL if it has none. */
const rq_scored_token *rq_task_scores(const rq_text_task *task, size_t place);
