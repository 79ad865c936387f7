/* A text that a model is continuing. It has its own cache, sampler and stop rules, so any number of
 * them share one set of weights, and one batch. */
#pragma once

#include "base/random.h"
#include "runtime/model.h"
#include "text/tokenizer/tokenizer.h"

typedef struct rq_request {
    rq_tokens prompt;
    rq_tokens stops; /* they must last until the text ends */
    size_t max_tokens;
    rq_sampling sampling; /* its `seen` is not read: the penalty is on the prompt and the reply */
    uint64_t seed;

    /* The logits of the positions below `logit_rows`, less the first `skipped_rows`, go to
     * `on_logits` a few at a time. The sequence's `choice` is by then made from the last. */
    size_t logit_rows, skipped_rows;
    void (*on_logits)(void *context, const float *logits, size_t count);
    void *context;
} rq_request;

typedef enum rq_end {
    RQ_NOT_ENDED,
    RQ_ENDED_BY_TOKEN,
    RQ_ENDED_BY_LENGTH,
    RQ_ENDED_BY_CONTEXT,
    RQ_ENDED_EARLY, /* by the caller or by a failure, or no text was started */
} rq_end;

/* Callers only read it, except that they may set `end` to RQ_ENDED_EARLY. */
typedef struct rq_sequence {
    rq_arena arena;
    rq_model *model;
    rq_cache *cache;
    rq_request request;
    rq_tokens tokens; /* the prompt and then the reply, without the token that stopped it */
    size_t cached;    /* how many of them have run */
    size_t reused;    /* how many of those were left by the text before */
    rq_end end;

    rq_random random;
    uint32_t *seen; /* the rows of the head that the penalty applies to */
    int32_t choice;
} rq_sequence;

/* The model is loaded, and outlives the sequence. */
rq_sequence *rq_sequence_open(rq_model *model, rq_error *error);
/* Takes NULL. */
void rq_sequence_close(rq_sequence *sequence);

/* Ends the last text and begins another, but runs nothing. The cache is kept for whatever beginning
 * the two share. */
bool rq_sequence_start(rq_sequence *sequence, const rq_request *request, rq_error *error);

/* How many tokens of a prompt, which is not empty, such a start would find in the cache. */
size_t rq_sequence_reusable(const rq_sequence *sequence, const rq_request *request);

/* What follows the prompt so far. It lasts until the next start. */
rq_tokens rq_sequence_reply(const rq_sequence *sequence);

/* Runs one batch for distinct sequences of one model. Those that are past their prompts get a token
 * each, and the others share the rest of the batch in their order; one whose prompt is thereby
 * done gets its first token. Those that have ended are passed over. A failure ends all that were in
 * the batch. A back end that keeps prompts apart gets two batches. */
bool rq_sequences_step(rq_sequence *const *sequences, size_t count, rq_error *error);
