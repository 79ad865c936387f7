/* A model with all that turns a user's words into a request: its tokenizer, its chat template, its
 * stop tokens and its own sampling. The tools and the public interface both run models through it.
 */
#pragma once

#include "runtime/sampling_options.h"
#include "runtime/sequence.h"
#include "text/chat/chat.h"

typedef struct rq_load_choices {
    const char *experts, *tokenizer;
    uint64_t context, ram, vram;
    bool int8_cache;
    bool
        no_verify; /* drops the hashes from the checkpoint itself, so it is not among the options */
} rq_load_choices;

/* Adds the options that set them. */
void rq_load_options(rq_options *table, rq_load_choices *choices);

/* Token ids need no tokenizer, and plain text no template. So a part that does not open keeps its
 * error, for whoever needs it. */
typedef struct rq_engine {
    rq_arena arena;
    rq_checkpoint *experts, *text_checkpoint; /* those that the choices name, or NULL */
    rq_model *model;
    rq_tokenizer *tokenizer; /* or NULL */
    rq_chat chat;
    rq_tokens stops;
    rq_sampling_defaults sampling;
    rq_error why_no_tokenizer, why_no_chat, why_no_sampling;
} rq_engine;

/* Reads all but the weights, so that a request can be checked before they take their time to load.
 * The checkpoint must outlive the engine. Close it even after a failure. */
bool rq_engine_open(rq_engine *engine, const rq_checkpoint *checkpoint,
                    const rq_load_choices *choices, rq_error *error);
bool rq_engine_load(rq_engine *engine, const char *device, const rq_observer *observer,
                    rq_error *error);
/* The first half of that: it gives the checkpoints' warnings, and chooses the back end. */
const rq_backend *rq_engine_backend(const rq_engine *engine, const char *device,
                                    const rq_observer *observer, rq_error *error);
/* Takes one that is zeroed. Its sequences are closed first. */
void rq_engine_close(rq_engine *engine);

/* Each is NULL, with the reason, where that part did not open. A chat may have no template. */
const rq_tokenizer *rq_engine_tokenizer(const rq_engine *engine, rq_error *error);
const rq_chat *rq_engine_chat(const rq_engine *engine, rq_error *error);

/* A request with no prompt yet, and no limit on its length. */
bool rq_engine_request(const rq_engine *engine, const rq_sampling_choices *choices,
                       rq_request *request, rq_error *error);

/* The prompt that asks for the conversation's next message. */
bool rq_engine_prompt(const rq_engine *engine, const rq_conversation *conversation, rq_arena *arena,
                      rq_tokens *prompt, rq_error *error);
