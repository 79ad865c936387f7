/* One sequence, from its prompt to its end. */
#pragma once

#include "runtime/sequence.h"

/* The tokens that end a text: the config's, generation_config.json's and, unless it is NULL, the
 * tokenizer's. */
bool rq_stop_tokens(const rq_checkpoint *checkpoint, const rq_tokenizer *tokenizer, rq_arena *arena,
                    rq_tokens *stops, rq_error *error);

/* Each may be NULL. */
typedef struct rq_listener {
    void (*on_token)(void *context, int32_t token);
    bool (*is_stopped)(void *context); /* asked before each batch */
    void *context;
} rq_listener;

/* In tokens a second; NaN where nothing was timed. */
typedef struct rq_rates {
    double prefill, decode;
} rq_rates;

bool rq_generate(rq_sequence *sequence, const rq_request *request, const rq_listener *listener,
                 rq_rates *rates, rq_error *error);
