/* Sums up the predictions of a text. */
#pragma once

#include "verify/passes.h"

/* Fills in the figures, the histogram and the worst positions of one lane. Standard errors take the
 * positions as independent. */
bool rq_score(rq_model_error *found, const rq_scored_text *text, size_t lane,
              const rq_tokenizer *tokenizer, rq_arena *arena, rq_error *error);
