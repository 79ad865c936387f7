/* Sums up the predictions of a text. */
#pragma once

#include "verify/passes.h"

/* Fills in the figures, the histogram and the worst positions of one lane. Standard errors take the
 * positions as independent. */
bool rq_score(rq_model_error *found, const rq_scored_text *text, size_t lane,
              const rq_tokenizer *tokenizer, rq_arena *arena, rq_error *error);

/* Gives the text of some tokens. */
typedef struct rq_speller {
    const char *(*spell)(const void *state, const int32_t *ids, size_t count, rq_arena *arena,
                         rq_error *error);
    const void *state;
} rq_speller;

/* The same, for a tokenizer that is not ours. */
bool rq_score_spelt(rq_model_error *found, const rq_scored_text *text, size_t lane,
                    rq_speller speller, rq_arena *arena, rq_error *error);
