/* BPE, byte-level or as in SentencePiece, with the same ids as the `tokenizers` library. */
#pragma once

#include "formats/side_files/side_files.h"

/* Never changes once open, so any number of threads may share one. */
typedef struct rq_tokenizer rq_tokenizer;

typedef struct rq_tokens {
    int32_t *ids; /* in the caller's arena */
    size_t count;
} rq_tokens;

/* Reads tokenizer.json or a rank file, with the tokens and settings that the files beside it add.
 */
rq_tokenizer *rq_tokenizer_open(const rq_side_source *files, rq_error *error);
/* Takes NULL. */
void rq_tokenizer_close(rq_tokenizer *tokenizer);

/* `text` is UTF-8, and may hold zeros. `add_specials` adds what the post-processor puts around a
 * text, except a prefix, such as a BOS, that the text already starts with. */
bool rq_tokenize(const rq_tokenizer *tokenizer, const char *text, size_t size, bool add_specials,
                 rq_arena *arena, rq_tokens *tokens, rq_error *error);

/* The same for a chat prompt, in which a mark keeps a control token as text, and is then dropped.
 */
bool rq_tokenize_prompt(const rq_tokenizer *tokenizer, const char *text, size_t size,
                        bool add_specials, rq_arena *arena, rq_tokens *tokens, rq_error *error);

/* Raw bytes, which may be part of a character, and then a zero. An id that the tokenizer lacks,
 * as in a padded vocabulary, has size 0. */
const char *rq_token_bytes(const rq_tokenizer *tokenizer, int32_t id, size_t *size);
/* The same for the token that starts a text, such as an answer, rather than continues one:
 * SentencePiece drops the space that it puts before each text. */
const char *rq_first_token_bytes(const rq_tokenizer *tokenizer, int32_t id, size_t *size);

/* Each is -1 where the tokenizer names none. */
int32_t rq_tokenizer_bos(const rq_tokenizer *tokenizer);
int32_t rq_tokenizer_eos(const rq_tokenizer *tokenizer);
