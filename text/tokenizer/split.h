/* The pre-tokenizer, which cuts a text into the words that merges stay inside. */
#pragma once

#include "text/tokenizer/normalizer.h"
#include "text/tokenizer/pattern.h"

enum { RQ_MAX_SPLIT_STEPS = 16 };

typedef struct rq_split_step {
    char *source; /* of the pattern */
    pcre2_code *pattern;
    bool keeps_gaps; /* the text between the matches */
} rq_split_step;

/* Which stretches of text between added tokens get a space mark first, if they lack one. */
typedef enum rq_prepending { RQ_PREPEND_NEVER, RQ_PREPEND_FIRST, RQ_PREPEND_ALWAYS } rq_prepending;

/* Starts zeroed. Each step cuts the pieces that the one before it left, around each match. */
typedef struct rq_splitter {
    rq_split_step steps[RQ_MAX_SPLIT_STEPS];
    size_t count;
    bool is_byte_level, is_metaspace;
    rq_prepending prepending;
} rq_splitter;

/* Appends one step of the "pre_tokenizer". */
bool rq_splitter_add(rq_splitter *splitter, const cJSON *step, rq_error *error);
void rq_splitter_free(rq_splitter *splitter);

typedef bool rq_word_sink(void *context, rq_string word, rq_error *error);

/* Hands each word of `text`, which is valid UTF-8, to `sink`. No word is empty.
 * `is_first` says that nothing came before the text. */
bool rq_split(const rq_splitter *splitter, rq_string text, bool is_first, rq_word_sink *sink,
              void *context, rq_error *error);
