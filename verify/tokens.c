#include "verify/tokens.h"

#define TOKENIZER_FILE "tokenizer.json"

static const rq_failure failure = {.check = "tokenizer", .file = TOKENIZER_FILE};

static bool has_tokenizer(const rq_checkpoint *model) {
    return rq_names_contain(&model->side_files, TOKENIZER_FILE);
}

static rq_tokenizer *open_tokenizer(const rq_checkpoint *model, rq_error *error) {
    const rq_side_source files = rq_checkpoint_sides(model);
    return rq_tokenizer_open(&files, error);
}

static const char *spelling(const rq_tokenizer *tokenizer, int32_t id) {
    return rq_token_bytes(tokenizer, id, &(size_t){0});
}

static bool compare_texts(rq_report *report, const rq_text *model, const rq_text *source,
                          rq_error *error) {
    const rq_tokens ours = model->corpus.tokens, theirs = source->corpus.tokens;
    for (size_t i = 0; i < rq_max(ours.count, theirs.count); i++) {
        const int32_t a = i < ours.count ? ours.ids[i] : -1;
        const int32_t b = i < theirs.count ? theirs.ids[i] : -1;
        if (a != b)
            return rq_report_failure(
                report, failure, error,
                "the tokenizers differ: the text's token %zu is '%s', and '%s' in the source", i,
                spelling(model->tokenizer, a), spelling(source->tokenizer, b));
    }
    return true;
}

bool rq_read_text(rq_text *text, rq_report *report, const rq_checkpoint *model,
                  const rq_checkpoint *source, const char *path, size_t max_tokens, size_t window,
                  rq_arena *arena, rq_error *error) {
    const rq_checkpoint *owner = has_tokenizer(source) ? source : model;
    if (!(text->tokenizer = open_tokenizer(owner, error)))
        return rq_fail_in(error, "a text needs a tokenizer, in the source or in the model");
    const rq_side_source files = rq_checkpoint_sides(owner);
    rq_reading reading = {path, &files, text->tokenizer, max_tokens};
    if (!rq_corpus_load(&text->corpus, &reading, window, arena, error))
        return false;
    if (!has_tokenizer(source) || !has_tokenizer(model) ||
        rq_report_has_failed(report, failure.check))
        return true;
    rq_text other = {.tokenizer = open_tokenizer(model, error)};
    reading.tokenizer = other.tokenizer;
    const bool ok = other.tokenizer &&
                    rq_corpus_load(&other.corpus, &reading, window, arena, error) &&
                    compare_texts(report, &other, text, error);
    rq_tokenizer_close(other.tokenizer);
    return ok;
}
