/* The text that a model wrote for its own calibration. A conversion keeps it in its journal, so
 * that one that resumes need not have it written again. */
#pragma once

#include "formats/checkpoint.h"
#include "runtime/backend.h"
#include "text/tokenizer/tokenizer.h"

typedef struct rq_own_text {
    rq_tokens tokens;
    uint64_t key;   /* a hash of all that decides them */
    double seconds; /* that writing took in this run */
} rq_own_text;

/* What the texts are for. */
typedef struct rq_text_use {
    const rq_checkpoint *source;
    const rq_backend *gpu; /* or NULL */
    const char *destination;
    bool only_checked; /* nothing will be measured on them, so the model need not write */
} rq_text_use;

/* From the destination's journal where that has this very text, and else from the model. */
bool rq_own_text_get(rq_own_text *text, size_t count, size_t window, const rq_text_use *use,
                     const rq_observer *observer, rq_arena *arena, rq_error *error);

bool rq_own_text_keep(const rq_own_text *text, const char *journal, rq_error *error);
