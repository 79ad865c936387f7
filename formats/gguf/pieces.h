/* GGUF gives SentencePiece's tokens scores, where a tokenizer.json lists merges. */
#pragma once

#include "base/json.h"

enum { RQ_MAX_PIECE_BYTES = 128 }; /* a piece's merges grow with the square of its length */

typedef struct rq_piece {
    const char *text;
    double score;
    size_t id;
} rq_piece;

/* Adds to `list` each pair of pieces that makes a third, best first, and reorders the pieces.
 * Sets `*why_not` instead where they are past a limit. */
bool rq_add_piece_merges(rq_json_builder *json, cJSON *list, rq_piece *pieces, size_t count,
                         const char **why_not, rq_arena *arena, rq_error *error);
