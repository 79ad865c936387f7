/* tiktoken's rank files: on each line a token in base64, and its rank, which is its id. */
#pragma once

#include "formats/side_files/side_files.h"
#include "text/tokenizer/unicode.h"

#define RQ_RANK_FILE "tiktoken.model"

enum { RQ_MAX_RANKED_BYTES = 4096 };

/* By its first line. SentencePiece's models have the same names. */
bool rq_is_rank_file(const rq_side_file *file);

/* `bytes` lasts only for the call. */
typedef bool rq_rank_sink(void *context, rq_string bytes, uint32_t rank, rq_error *error);

/* The caller names the file in a failure. */
bool rq_read_ranks(const rq_side_file *file, rq_rank_sink *sink, void *context, rq_error *error);
