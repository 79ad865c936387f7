/* The text that two models are compared on, and whether they would read it alike. */
#pragma once

#include "runtime/corpus.h"
#include "verify/report.h"

/* The caller closes the tokenizer, even after an error. */
typedef struct rq_text {
    rq_tokenizer *tokenizer;
    rq_corpus corpus;
} rq_text;

/* Takes the source's tokenizer, or the model's where the source has none. Tokenizers that differ
 * on this text are a failure. */
bool rq_read_text(rq_text *text, rq_report *report, const rq_checkpoint *model,
                  const rq_checkpoint *source, const char *path, size_t max_tokens, size_t window,
                  rq_arena *arena, rq_error *error);
