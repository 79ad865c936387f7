#include "runtime/corpus.h"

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
