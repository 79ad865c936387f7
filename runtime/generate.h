/* From a prompt to its continuation. */
#pragma once

#include "runtime/model.h"
#include "text/tokenizer/tokenizer.h"

/* The tokens that end a text: the config's, generation_config.json's and, unless it is NULL, the
 * tokenizer's. */
bool rq_stop_tokens(const rq_checkpoint *checkpoint, const rq_tokenizer *tokenizer, rq_arena *arena,
                    rq_tokens *stops, rq_error *error);

typedef struct rq_request {
    rq_tokens prompt, stops;
    size_t max_tokens;
    rq_sampling sampling; /* its `seen` is not read: the penalty is on the prompt and the reply */
    uint64_t seed;
    /* NULL starts afresh. Otherwise the tokens that the model has run, with room for its context:
     * what the prompt shares with them is not run again, and they are kept up to date. */
    rq_tokens *cached;
    /* Each may be NULL. The first gets the prompt's logits, a few rows at a time. */
    void (*on_logits)(void *context, const float *logits, size_t count);
    void (*on_token)(void *context, int32_t token);
    bool (*is_stopped)(void *context); /* asked before each batch and each token */
    void *context;
} rq_request;

typedef struct rq_reply {
    rq_tokens tokens; /* without the one that stopped it */
    enum { RQ_ENDED_BY_TOKEN, RQ_ENDED_BY_LENGTH, RQ_ENDED_BY_CONTEXT, RQ_ENDED_BY_CALLER } end;
    size_t reused;                    /* of the prompt's tokens */
    double prefill_rate, decode_rate; /* in tokens a second; NaN where nothing was timed */
} rq_reply;

/* The prompt is not empty. */
bool rq_generate(rq_model *model, const rq_request *request, rq_arena *arena, rq_reply *reply,
                 rq_error *error);
