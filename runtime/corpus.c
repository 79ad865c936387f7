#include "runtime/corpus.h"

#include <stdlib.h>
#include <string.h>

#include "base/arith.h"
#include "base/scratch.h"

static bool mark_window_starts(rq_corpus *corpus, const rq_tokenizer *tokenizer, rq_arena *arena,
                               rq_error *error) {
    rq_tokens specials;
    if (!rq_tokenize(tokenizer, "", 0, true, arena, &specials, error))
        return false;
    if (specials.count && specials.ids[0] == rq_tokenizer_bos(tokenizer))
        for (size_t i = 0; i < corpus->tokens.count; i += corpus->window)
            corpus->tokens.ids[i] = specials.ids[0];
    return true;
}

bool rq_corpus_load(rq_corpus *corpus, const rq_reading *text, size_t window, rq_arena *arena,
                    rq_error *error) {
    *corpus = (rq_corpus){.window = window};
    if (!rq_read_tokens(text, arena, &corpus->tokens, &corpus->xxh3, error))
        return false;
    if (corpus->tokens.count < 2)
        return rq_fail(error, "%s: it has fewer than two tokens", text->path);
    return mark_window_starts(corpus, text->tokenizer, arena, error);
}

/* The text that is furthest behind in giving its whole windows, or `count` if all have. */
static size_t next_in_turn(const rq_tokens *texts, const size_t *taken, size_t count,
                           size_t window) {
    size_t next = count;
    double least = 1;
    for (size_t i = 0; i < count; i++) {
        if (texts[i].count - taken[i] < window)
            continue;
        const double progress = ((double)taken[i] + (double)window / 2) / (double)texts[i].count;
        if (progress < least) {
            least = progress;
            next = i;
        }
    }
    return next;
}

static void take(rq_tokens *all, const rq_tokens *text, size_t *taken, size_t count) {
    if (count)
        memcpy(all->ids + all->count, text->ids + *taken, count * sizeof *all->ids);
    all->count += count;
    *taken += count;
}

bool rq_corpus_mix(rq_corpus *corpus, const rq_tokens *texts, size_t count, size_t window,
                   const rq_tokenizer *tokenizer, rq_arena *arena, rq_error *error) {
    size_t total = 0;
    for (size_t i = 0; i < count; i++)
        total += texts[i].count;
    *corpus = (rq_corpus){.window = window};
    corpus->tokens.ids = rq_arena_alloc(arena, total, sizeof(int32_t), error);
    size_t *taken = rq_arena_alloc(arena, count, sizeof *taken, error);
    if (!corpus->tokens.ids || !taken)
        return false;
    for (size_t i; (i = next_in_turn(texts, taken, count, window)) < count;)
        take(&corpus->tokens, &texts[i], &taken[i], window);
    for (size_t i = 0; i < count; i++)
        take(&corpus->tokens, &texts[i], &taken[i], texts[i].count - taken[i]);
    return mark_window_starts(corpus, tokenizer, arena, error);
}

static int by_key(const void *left, const void *right) {
    const uint64_t a = *(const uint64_t *)left, b = *(const uint64_t *)right;
    return (a > b) - (a < b);
}

bool rq_corpus_variety(const rq_corpus *corpus, float *variety, rq_error *error) {
    enum { BITS = 16 }; /* of a key that each token has to itself */
    const rq_tokens text = corpus->tokens;
    rq_scratch scratch = {0};
    if (!rq_scratch_reserve(&scratch, text.count * sizeof(uint64_t), error))
        return false;
    uint64_t *keys = scratch.data;
    for (size_t t = 0; t < text.count; t++)
        keys[t] = (t ? keys[t - 1] << BITS : 0) ^ (uint64_t)text.ids[t];
    qsort(keys, text.count, sizeof *keys, by_key);
    size_t distinct = 1;
    for (size_t t = 1; t < text.count; t++)
        distinct += keys[t] != keys[t - 1];
    *variety = (float)distinct / (float)text.count;
    rq_scratch_free(&scratch);
    return true;
}
