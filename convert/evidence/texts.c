#include "convert/evidence/texts.h"

#include "base/hash.h"
#include "convert/evidence/author.h"
#include "convert/evidence/duration.h"
#include "convert/evidence/framing.h"
#include "runtime/coverage.h"
#include "text/tokenizer/document.h"

enum { DEFAULT_WINDOW = 512, DEFAULT_TOKENS = 64 * DEFAULT_WINDOW };

/* Each array has the files, and then the model's own text if there is one. */
struct gathering {
    rq_texts *texts;
    rq_reading reading; /* of any file; its `max_tokens` are those of all the texts */
    size_t window, count;
    size_t *shares;
    rq_tokens *tokens;
    uint64_t *hashes;
    rq_arena scratch;
};

static rq_reading reading_of(const struct gathering *work, size_t file, size_t max_tokens) {
    rq_reading reading = work->reading;
    reading.path = work->texts->paths.names[file];
    reading.max_tokens = max_tokens;
    return reading;
}

static bool check_length(const char *path, size_t count, rq_error *error) {
    return count >= 2 || rq_fail(error, "%s: it has fewer than two tokens", path);
}

/* Starts each share at all that its text could give. */
static bool measure_texts(struct gathering *work, rq_error *error) {
    for (size_t i = 0; i < work->count; i++)
        work->shares[i] = work->reading.max_tokens;
    for (size_t i = 0; work->count > 1 && i < work->texts->paths.count; i++) {
        const rq_reading reading = reading_of(work, i, work->reading.max_tokens);
        rq_arena arena = {0};
        rq_tokens start;
        const bool ok = rq_read_tokens(&reading, &arena, &start, &(uint64_t){0}, error);
        rq_arena_free(&arena);
        if (!ok)
            return false;
        work->shares[i] = start.count;
    }
    return true;
}

/* Lowers the shares to the highest level that they can all have, and hands out what that leaves. */
static void level_shares(size_t *shares, size_t count, size_t total) {
    size_t level = 0, left = total;
    for (size_t rise = 1; rise; level += rise) {
        size_t above = 0;
        left = total;
        for (size_t i = 0; i < count; i++) {
            above += shares[i] > level;
            left -= rq_min(shares[i], level);
        }
        rise = above ? left / above : 0;
    }
    for (size_t i = 0; i < count; i++)
        if (shares[i] > level) {
            shares[i] = level + (left > 0);
            left -= left > 0;
        }
}

static bool draw_files(struct gathering *work, rq_error *error) {
    if (!measure_texts(work, error))
        return false;
    level_shares(work->shares, work->count, work->reading.max_tokens);
    for (size_t i = 0; i < work->texts->paths.count; i++) {
        const rq_reading reading = reading_of(work, i, work->shares[i]);
        if (!check_length(reading.path, work->shares[i], error) ||
            !rq_draw_tokens(&reading, work->window, &work->scratch, &work->tokens[i],
                            &work->hashes[i], error) ||
            !check_length(reading.path, work->tokens[i].count, error))
            return false;
    }
    return true;
}

static bool gather(struct gathering *work, const rq_text_use *use, const rq_observer *observer,
                   rq_arena *arena, rq_error *error) {
    rq_texts *texts = work->texts;
    const size_t count = work->count, last = count - 1;
    if (work->reading.max_tokens / count < 2)
        return rq_fail_usage(error, "--max-tokens must be at least 2 for each of the %zu texts",
                             count);
    work->shares = rq_arena_alloc(&work->scratch, count, sizeof *work->shares, error);
    work->tokens = rq_arena_alloc(&work->scratch, count, sizeof *work->tokens, error);
    work->hashes = rq_arena_alloc(&work->scratch, count, sizeof *work->hashes, error);
    if (!work->shares || !work->tokens || !work->hashes)
        return false;
    if (!draw_files(work, error))
        return rq_fail_in(error, "--calibrate");
    /* The model's own text has conversations. */
    if (!texts->model_writes &&
        !rq_frame_as_chat(work->tokens, count, work->window, work->reading.files,
                          work->reading.tokenizer, error))
        return false;

    if (texts->model_writes && !use->only_checked) {
        if (!rq_own_text_get(&texts->own, work->shares[last], work->window, use, observer, arena,
                             error))
            return rq_fail_in(error, "--self-calibrate");
        const rq_tokens own = work->tokens[last] = texts->own.tokens;
        work->hashes[last] = XXH3_64bits(own.ids, own.count * sizeof *own.ids);
    }
    if (!rq_corpus_mix(&texts->corpus, work->tokens, count, work->window, work->reading.tokenizer,
                       arena, error))
        return false;
    texts->corpus.xxh3 =
        count == 1 ? work->hashes[0] : XXH3_64bits(work->hashes, count * sizeof *work->hashes);
    return true;
}

/* Its context is the window. */
static rq_model *open_model(const rq_checkpoint *source, size_t context, rq_error *error) {
    rq_model *model = rq_model_open(source, context, error);
    if (model && !context)
        model->context = rq_min(model->context, DEFAULT_WINDOW);
    return model;
}

bool rq_texts_gather(rq_texts *texts, const rq_text_use *use, const rq_observer *observer,
                     rq_arena *arena, rq_error *error) {
    const rq_side_source files = rq_checkpoint_sides(use->source);
    rq_model *model = open_model(use->source, texts->context, error);
    if (!model)
        rq_fail_naming_transformers(
            use->source, "imatrix SRC FILE --text TEXT, and convert with --imatrix FILE", error);
    rq_tokenizer *tokenizer = model ? rq_tokenizer_open(&files, error) : NULL;
    struct gathering work = {texts,
                             {NULL, &files, tokenizer,
                              .max_tokens = texts->max_tokens ? texts->max_tokens : DEFAULT_TOKENS},
                             model ? model->context : 0,
                             .count = texts->paths.count + texts->model_writes};
    rq_model_close(model);
    const bool ok =
        tokenizer ? gather(&work, use, observer, arena, error)
                  : rq_fail_in(error, texts->paths.count ? "--calibrate" : "--self-calibrate");
    rq_tokenizer_close(tokenizer);
    rq_arena_free(&work.scratch);
    return ok;
}

double rq_self_calibration_seconds(const rq_checkpoint *source) {
    rq_error ignored;
    const rq_side_source files = rq_checkpoint_sides(source);
    rq_model *model = open_model(source, 0, &ignored);
    const char *tokenizer;
    double seconds = 0;
    if (model && rq_find_tokenizer(&files, &tokenizer, &ignored) && tokenizer)
        seconds = rq_forecast_writing(model, DEFAULT_TOKENS) +
                  rq_calibration_seconds(model, DEFAULT_TOKENS);
    rq_model_close(model);
    return seconds;
}
