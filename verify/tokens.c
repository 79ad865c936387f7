#include "verify/tokens.h"

#include <string.h>

#include "base/arith.h"
#include "text/tokenizer/document.h"

#define TOKENIZER_FILE "tokenizer.json"

static const rq_failure failure = {.check = "tokenizer", .file = TOKENIZER_FILE};

static bool has_tokenizer(const rq_checkpoint *model) {
    const rq_side_source files = rq_checkpoint_sides(model);
    const char *name;
    return rq_names_contain(&model->side_files, TOKENIZER_FILE) ||
           (rq_find_tokenizer(&files, &name, &(rq_error){0}) && name);
}

const rq_checkpoint *rq_tokenizer_owner(const rq_checkpoint *model, const rq_checkpoint *source) {
    return has_tokenizer(source) ? source : model;
}

bool rq_text_reader_open(rq_text_reader *reader, rq_error *error) {
    const rq_side_source files = rq_checkpoint_sides(reader->owner);
    return (reader->tokenizer = rq_tokenizer_open(&files, error));
}

/* One whole window from the middle of each of as many equal parts, but the last may be short. */
static void keep_spread_windows(rq_corpus *corpus, size_t tokens) {
    const size_t window = corpus->window, wanted = rq_ceil_div(tokens, window);
    const size_t whole = rq_max(corpus->tokens.count / window, wanted);
    for (size_t i = 0; i < wanted; i++) {
        const size_t to = i * window, from = rq_share(whole, 2 * i + 1, 2 * wanted) * window;
        const size_t count = rq_min(window, tokens - to);
        memmove(corpus->tokens.ids + to, corpus->tokens.ids + from, count * sizeof(int32_t));
        if (corpus->is_prompt)
            memmove(corpus->is_prompt + to, corpus->is_prompt + from, count * sizeof(bool));
    }
    corpus->tokens.count = tokens;
}

static bool read_with(const rq_tokenizer *tokenizer, const rq_text_reader *reader, const char *path,
                      rq_corpus *corpus, rq_arena *arena, rq_error *error) {
    const rq_side_source files = rq_checkpoint_sides(reader->owner);
    const bool marks = reader->marks_prompts && tokenizer == reader->tokenizer;
    const rq_reading reading = {path, &files, tokenizer,
                                reader->spreads ? SIZE_MAX : reader->max_tokens,
                                .is_prompt = marks ? &corpus->is_prompt : NULL};
    if (!rq_corpus_load(corpus, &reading, reader->window, arena, error))
        return false;
    if (corpus->tokens.count > reader->max_tokens)
        keep_spread_windows(corpus, reader->max_tokens);
    return true;
}

bool rq_read_text(const rq_text_reader *reader, const char *path, rq_corpus *corpus,
                  rq_arena *arena, rq_error *error) {
    return read_with(reader->tokenizer, reader, path, corpus, arena, error);
}

struct tokenized {
    const rq_tokenizer *tokenizer;
    rq_tokens tokens;
};

static int32_t id_at(struct tokenized text, size_t index) {
    return index < text.tokens.count ? text.tokens.ids[index] : -1;
}

static const char *spelling(struct tokenized text, size_t index) {
    return rq_token_bytes(text.tokenizer, id_at(text, index), &(size_t){0});
}

static bool compare_tokens(rq_report *report, struct tokenized ours, struct tokenized theirs,
                           rq_error *error) {
    for (size_t i = 0; i < rq_max(ours.tokens.count, theirs.tokens.count); i++)
        if (id_at(ours, i) != id_at(theirs, i))
            return rq_report_failure(
                report, failure, error,
                "the tokenizers differ: the text's token %zu is '%s', and '%s' in the source", i,
                spelling(ours, i), spelling(theirs, i));
    return true;
}

bool rq_verify_tokens(rq_candidate *model, const rq_text_reader *reader, const rq_names *paths,
                      const rq_corpus *corpora, rq_error *error) {
    rq_report *report = &model->report;
    if (reader->owner == model->checkpoint || !has_tokenizer(model->checkpoint) ||
        rq_report_has_failed(report, failure.check))
        return true;
    rq_text_reader own = {.owner = model->checkpoint};
    rq_arena arena = {0};
    bool ok = rq_text_reader_open(&own, error);
    for (size_t i = 0; ok && i < paths->count && !rq_report_has_failed(report, failure.check);
         i++) {
        rq_corpus corpus;
        ok = read_with(own.tokenizer, reader, paths->names[i], &corpus, &arena, error) &&
             compare_tokens(report, (struct tokenized){own.tokenizer, corpus.tokens},
                            (struct tokenized){reader->tokenizer, corpora[i].tokens}, error);
    }
    rq_arena_free(&arena);
    rq_tokenizer_close(own.tokenizer);
    return ok;
}

bool rq_verify_unseen(rq_candidate *model, const char *path, const rq_tokens *tokens,
                      bool must_be_unseen, rq_error *error) {
    if (!model->report.record.recipe.calibration_tokens ||
        !rq_find_passages(&model->report.record.recipe.passages, tokens->ids, tokens->count))
        return true;
    if (must_be_unseen)
        return rq_fail_usage(error,
                             "%s: %s was calibrated on passages of this text, which flatters "
                             "its KL; give the model card another",
                             path, model->path);
    return rq_names_add(&model->report.seen_texts, &model->report.arena, path, error) &&
           rq_report_gap(&model->report, error,
                         "unseen text in %s, since the model was calibrated on passages of it",
                         rq_path_name(path));
}
