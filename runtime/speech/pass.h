/* A speech model's forward pass. Its blocks are the back end's operations. What joins them is a few
 * sums and norms, which are done on the host, so the stream comes back after each layer. */
#pragma once

#include "runtime/speech/frames.h"

typedef struct rq_speech_pass {
    rq_arena arena;
    const rq_tower *tower;
    rq_cache *cache; /* the backbone's */

    /* The frames at hand: at most the back end's max_batch. */
    const rq_frame *frames;
    size_t position, count;

    /* Each has a row for each of them. */
    int32_t *ids;
    float *hidden, *embedded, *looked_up, *joined;
} rq_speech_pass;

/* The tower is loaded. Close the pass even after a failure. */
bool rq_speech_pass_open(rq_speech_pass *pass, const rq_tower *tower, rq_error *error);
void rq_speech_pass_close(rq_speech_pass *pass);

/* Leaves the backbone's output in `hidden`, after its final norm. */
bool rq_speech_backbone(rq_speech_pass *pass, rq_error *error);

/* Takes `hidden` through one of the tower's layers. It reads the frame that follows each one at
 * hand, but no code that is drawn after this layer. */
bool rq_speech_layer(rq_speech_pass *pass, size_t index, rq_error *error);

/* For one frame, from `hidden`: of the next token after the backbone, and of the next code after a
 * layer that has a head. */
bool rq_speech_token_logits(const rq_speech_pass *pass, float *logits, rq_error *error);
bool rq_speech_code_logits(const rq_speech_pass *pass, size_t layer, float *logits,
                           rq_error *error);
