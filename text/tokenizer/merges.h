/* Byte-pair encoding: a word starts as its bytes or its characters, and neighbours merge in the
 * order of a list. */
#pragma once

#include "text/tokenizer/pairs.h"
#include "text/tokenizer/tokenizer.h"
#include "text/tokenizer/vocabulary.h"

typedef struct rq_merges {
    const rq_vocabulary *vocabulary;
    int32_t byte_ids[256]; /* -1 for a byte that has no token */
    int32_t unknown_id;    /* or -1 */
    rq_pairs ranks;        /* of two ids, from 1 */
    int32_t *merged_ids;   /* by rank */
    int32_t count;
    bool prefers_whole_words, fuses_unknowns;
    bool stops_at_spaces; /* nothing joins a space mark to the text before it */
} rq_merges;

/* Reads all of the "model" but its vocabulary, which must outlive the merges. */
bool rq_merges_load(rq_merges *merges, const cJSON *model, const rq_vocabulary *vocabulary,
                    rq_arena *arena, rq_error *error);

/* The start of a text that no merge joins to the rest. SentencePiece has no pre-tokenizer, and
 * this spares it the time and memory of a word as long as the text. */
rq_string rq_first_word(const rq_merges *merges, rq_string text);

/* Memory that one word leaves to the next. Starts zeroed. */
typedef struct rq_merge_space {
    bool shuns_declared; /* so that text which spells an added token does not merge into it */
    size_t capacity;
    struct rq_symbol *symbols;
    struct rq_candidate *heap;
    char *spelling;
    int32_t *ids;
} rq_merge_space;

/* The ids last until `space` is used again. */
bool rq_merge_word(const rq_merges *merges, rq_string word, rq_merge_space *space, rq_arena *arena,
                   rq_tokens *tokens, rq_error *error);
