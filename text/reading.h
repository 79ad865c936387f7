/* The tokens of a user's file: plain text, or JSONL of `text` or `messages` records. */
#pragma once

#include "text/tokenizer/tokenizer.h"

typedef struct rq_reading {
    const char *path;
    const rq_side_source *files; /* with the chat template that conversations go through */
    const rq_tokenizer *tokenizer;
    size_t max_tokens;
    /* NULL, or rq_read_tokens leaves here whether each token is outside an assistant's turns, in a
     * conversation that has some. A text with no conversation leaves it as it is. */
    bool **is_prompt;
} rq_reading;

/* The first `max_tokens` of the whole file, from no more of it than they need. `*xxh3` is the hash
 * of that part, without a byte order mark and with plain newlines. */
bool rq_read_tokens(const rq_reading *reading, rq_arena *arena, rq_tokens *tokens, uint64_t *xxh3,
                    rq_error *error);

/* `max_tokens`, which is not zero, in windows from evenly spread places, with neighbours from
 * places far apart. The last may be short. A file that has no more tokens is taken whole and in
 * order.
 * `*xxh3` is the hash of the plain text or, where the file is too large to read, of the tokens. */
bool rq_draw_tokens(const rq_reading *reading, size_t window, rq_arena *arena, rq_tokens *tokens,
                    uint64_t *xxh3, rq_error *error);
