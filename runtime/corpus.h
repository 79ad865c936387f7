/* A text cut into windows of tokens, to measure or calibrate a model on. */
#pragma once

#include "text/reading.h"

typedef struct rq_corpus {
    rq_tokens tokens; /* the windows, end to end */
    size_t window;    /* the last may be short */
    uint64_t xxh3;    /* of as much of the text as was read */
    bool *is_prompt;  /* NULL, or for each token, as in rq_reading */
} rq_corpus;

/* Where the tokenizer adds a BOS, that replaces the first token of each window. */
bool rq_corpus_load(rq_corpus *corpus, const rq_reading *text, size_t window, rq_arena *arena,
                    rq_error *error);

/* The same for several texts. Their whole windows take turns, and what is left of each comes last.
 * The hash is left to the caller. */
bool rq_corpus_mix(rq_corpus *corpus, const rq_tokens *texts, size_t count, size_t window,
                   const rq_tokenizer *tokenizer, rq_arena *arena, rq_error *error);

/* The share of its tokens that are not repeats. One that follows the same three as an earlier one
 * gives a model much the same inputs. */
bool rq_corpus_variety(const rq_corpus *corpus, float *variety, rq_error *error);
