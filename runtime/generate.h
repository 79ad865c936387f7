/* From a prompt to its continuation. */
#pragma once

#include "runtime/model.h"
#include "runtime/text/tokenizer.h"

/* The tokens that end a text: the config's, generation_config.json's and, unless it is NULL, the
 * tokenizer's. */
bool rq_stop_tokens(const rq_checkpoint *checkpoint, const rq_tokenizer *tokenizer, rq_arena *arena,
                    rq_tokens *stops, rq_error *error);

typedef struct rq_request {
    rq_tokens prompt, stops;
    size_t max_tokens;
    rq_sampling sampling;
    uint64_t seed;
    /* Each may be NULL. The first gets the prompt's logits, a few rows at a time. */
    void (*on_logits)(void *context, const float *logits, size_t count);
    void (*on_token)(void *context, int32_t token);
    void *context;
} rq_request;

typedef struct rq_reply {
    rq_tokens tokens; /* without the one that stopped it */
    enum { RQ_ENDED_BY_TOKEN, RQ_ENDED_BY_LENGTH, RQ_ENDED_BY_CONTEXT } end;
    double prefill_rate, decode_rate; /* in tokens a second; NaN where nothing was timed */
} rq_reply;

/* Starts from an empty cache. */
bool rq_generate(rq_model *model, const rq_request *request, rq_arena *arena, rq_reply *reply,
                 rq_error *error);
