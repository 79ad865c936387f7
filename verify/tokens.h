/* The texts that models are compared on, and whether they would read them as their source does. */
#pragma once

#include "runtime/corpus.h"
#include "verify/report.h"

/* Reads texts as one checkpoint does. */
typedef struct rq_text_reader {
    const rq_checkpoint *owner;
    rq_tokenizer *tokenizer; /* the caller closes it */
    size_t max_tokens, window;
    bool marks_prompts;
    bool spreads; /* the windows over the whole text */
} rq_text_reader;

/* The source, or the model where the source has no tokenizer. */
const rq_checkpoint *rq_tokenizer_owner(const rq_checkpoint *model, const rq_checkpoint *source);

/* Takes a reader that lacks only its tokenizer. */
bool rq_text_reader_open(rq_text_reader *reader, rq_error *error);
bool rq_read_text(const rq_text_reader *reader, const char *path, rq_corpus *corpus,
                  rq_arena *arena, rq_error *error);

/* Records a failure if the model's own tokenizer finds other tokens in one of the texts. */
bool rq_verify_tokens(rq_candidate *model, const rq_text_reader *reader, const rq_names *paths,
                      const rq_corpus *corpora, rq_error *error);

/* A GGUF's record knows its calibration text by some of its passages. A text that has one is an
 * error if it `must_be_unseen`, and otherwise a gap in the report. */
bool rq_verify_unseen(rq_candidate *model, const char *path, const rq_tokens *tokens,
                      bool must_be_unseen, rq_error *error);
