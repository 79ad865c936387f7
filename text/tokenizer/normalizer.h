/* What is done to a text before it is split. */
#pragma once

#include "base/json.h"
#include "text/tokenizer/unicode.h"

/* How SentencePiece writes a space. */
#define RQ_SPACE_MARK "\u2581"

/* Starts zeroed. The steps give the same text in any order. */
typedef struct rq_normalizer {
    bool nfc, prepends_mark, marks_spaces;
} rq_normalizer;

/* Adds one step of the "normalizer". */
bool rq_normalizer_add(rq_normalizer *normalizer, const cJSON *step, rq_error *error);

/* Points `*text`, which is not empty, at its normal form. */
bool rq_normalize(const rq_normalizer *normalizer, rq_string *text, rq_arena *arena,
                  rq_error *error);

/* Whether a step is a Replace of the one string with the other. */
bool rq_step_replaces(const cJSON *step, const char *from, const char *to);
