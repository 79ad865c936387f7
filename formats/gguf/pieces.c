#include "formats/gguf/pieces.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>

typedef struct merge {
    const rq_piece *left, *right, *whole;
} merge;

static int compare_texts(const void *a, const void *b) {
    return strcmp(((const rq_piece *)a)->text, ((const rq_piece *)b)->text);
}

static int descending(double a, double b) {
    return (a < b) - (a > b);
}

/* Of merges with equal scores, such as Llama 2's runs of spaces, SentencePiece takes the leftmost,
 * so one piece keeps growing. Putting longer left sides first does the same. */
static int compare_merges(const void *first, const void *second) {
    const merge *a = first, *b = second;
    int order = descending(a->whole->score, b->whole->score);
    if (!order)
        order = descending((double)strlen(a->left->text), (double)strlen(b->left->text));
    return order ? order : descending((double)b->whole->id, (double)a->whole->id);
}

static const rq_piece *find(const rq_piece *pieces, size_t count, const char *text, size_t size) {
    char copy[RQ_MAX_PIECE_BYTES + 1];
    *(char *)mempcpy(copy, text, size) = '\0';
    return bsearch(&(rq_piece){.text = copy}, pieces, count, sizeof *pieces, compare_texts);
}

/* Files that were made without the SentencePiece model have one score for all. Ids then give the
 * order in which the pieces were learnt. */
static void mend_scores(rq_piece *pieces, size_t count) {
    bool differ = false;
    for (size_t i = 0; i < count; i++) {
        if (isnan(pieces[i].score))
            pieces[i].score = -INFINITY;
        differ |= pieces[i].score != pieces[0].score;
    }
    for (size_t i = 0; !differ && i < count; i++)
        pieces[i].score = -(double)pieces[i].id;
}

bool rq_add_piece_merges(rq_json_builder *json, cJSON *list, rq_piece *pieces, size_t count,
                         const char **why_not, rq_arena *arena, rq_error *error) {
    mend_scores(pieces, count);
    qsort(pieces, count, sizeof *pieces, compare_texts);
    merge *merges = NULL;
    size_t found = 0;
    for (const rq_piece *whole = pieces; whole < pieces + count; whole++) {
        const size_t size = strlen(whole->text);
        if (size > RQ_MAX_PIECE_BYTES || found + size > RQ_MAX_JSON_ITEMS)
            return (*why_not = rq_arena_printf(
                        arena, error,
                        "it has a token of more than %d bytes, or more than %d merges",
                        RQ_MAX_PIECE_BYTES, RQ_MAX_JSON_ITEMS));
        for (size_t cut = 1; cut < size; cut++) {
            const rq_piece *left = find(pieces, count, whole->text, cut);
            const rq_piece *right =
                left ? find(pieces, count, whole->text + cut, size - cut) : NULL;
            if (!right)
                continue;
            if (!(merges = rq_arena_grow(arena, merges, found, sizeof *merges, error)))
                return false;
            merges[found++] = (merge){left, right, whole};
        }
    }
    if (found)
        qsort(merges, found, sizeof *merges, compare_merges);
    for (size_t i = 0; i < found; i++) {
        cJSON *pair = rq_json_add_array(json, list, NULL);
        rq_json_add_string(json, pair, NULL, merges[i].left->text);
        rq_json_add_string(json, pair, NULL, merges[i].right->text);
    }
    return true;
}
