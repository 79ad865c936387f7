/* Whether a checkpoint's tokenizer files are whole, even where we cannot run their kind. */
#pragma once

#include "formats/side_files/side_files.h"

/* Each is one past the highest id, or 0 where nothing says. */
typedef struct rq_token_counts {
    uint64_t own;   /* of the tokenizer's own vocabulary */
    uint64_t added; /* of its added tokens but padding, for which a sound model may have no row */
} rq_token_counts;

/* Fails, naming the file, where one is cut short or is a Git LFS pointer. It takes about as much
 * memory as the largest file has bytes. A source that generates its files passes, with no counts.
 */
bool rq_tokenizer_check(const rq_side_source *files, rq_token_counts *counts, rq_error *error);
