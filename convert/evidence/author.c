#include "convert/evidence/author.h"

#include <string.h>

#include "convert/evidence/duration.h"
#include "convert/evidence/narrowed.h"
#include "convert/evidence/starts.h"
#include "runtime/engine.h"
#include "text/tokenizer/pipeline.h"

/* The caches may take half as much as the weights, within these bounds. */
enum { MAX_BATCH = 32, MIN_CACHE_BYTES = 256 << 20, MAX_CACHE_BYTES = 1 << 30 };
/* A text is in a loop once its last so many tokens have come up so often before. */
enum { LOOP_TOKENS = 8, LOOP_REPEATS = 3 };
enum { USUAL_START_TOKENS = 24 };

/* Without the cut, one rare token leads to more, and a small model's text falls apart. */
static const rq_sampling sampling = {.temperature = 1, .top_p = 1, .min_p = 0.02f};

/* A window that a sequence is writing. */
struct page {
    size_t number, texts;
    int32_t *ids;
    size_t count, size;
};

struct author {
    rq_arena arena;
    rq_checkpoint narrowed;
    rq_engine engine;
    bool chats; /* it has a template that works */
    rq_tokens text;
    size_t window, next_window;
    size_t batch;
    rq_sequence *sequences[MAX_BATCH];
    struct page pages[MAX_BATCH];
};

static uint64_t copy_bytes(const rq_model *model) {
    return rq_min(rq_checkpoint_parameters(model->checkpoint),
                  rq_checkpoint_bytes(model->checkpoint));
}

/* Of the sizes alone, so that the text does not depend on how much memory is free. The windows are
 * spread evenly over the rounds, since a small last batch takes nearly as long as a full one. */
static size_t choose_batch(const rq_model *model, size_t tokens) {
    const uint64_t each = rq_host_cache_bytes(&model->architecture, model->context);
    const uint64_t room = rq_min(rq_max(copy_bytes(model) / 2, MIN_CACHE_BYTES), MAX_CACHE_BYTES);
    const size_t most = rq_min(rq_max(room / rq_max(each, 1), 1), MAX_BATCH);
    const size_t windows = rq_ceil_div(tokens, model->context);
    return rq_ceil_div(windows, rq_ceil_div(windows, most));
}

double rq_forecast_writing(const rq_model *model, size_t tokens) {
    return rq_writing_seconds(model, copy_bytes(model), tokens, choose_batch(model, tokens));
}

static void append(struct page *page, rq_tokens tokens) {
    for (size_t i = 0; i < tokens.count && page->count < page->size; i++)
        page->ids[page->count++] = tokens.ids[i];
}

static bool append_words(const struct author *self, struct page *page, const char *words,
                         rq_arena *arena, rq_error *error) {
    rq_tokens tokens;
    if (!words ||
        !rq_tokenize(self->engine.tokenizer, words, strlen(words), false, arena, &tokens, error))
        return false;
    append(page, tokens);
    return true;
}

static bool ask(const struct author *self, const char *question, rq_arena *arena, rq_tokens *prompt,
                rq_error *error) {
    rq_conversation conversation = {0};
    const bool ok = rq_conversation_add(&conversation, "user", question, error) &&
                    rq_engine_prompt(&self->engine, &conversation, arena, prompt, error);
    rq_conversation_free(&conversation);
    return ok;
}

static bool append_start(const struct author *self, struct page *page, const rq_genre *genre,
                         const char *start, rq_arena *arena, rq_error *error) {
    if (genre->asks && self->chats) {
        rq_tokens prompt;
        if ((page->count && !append_words(self, page, "\n", arena, error)) ||
            !ask(self, start, arena, &prompt, error))
            return false;
        append(page, prompt);
        return true;
    }
    const char *words =
        rq_arena_printf(arena, error, genre->asks ? "%sQuestion: %s\nAnswer:" : "%s%s",
                        page->count ? "\n\n" : "", start);
    if (!page->count)
        append(page, self->engine.tokenizer->prefix);
    return append_words(self, page, words, arena, error);
}

/* A window's starts and seeds follow from its number, whatever else is in its batch. */
static bool start_text(const struct author *self, struct page *page, rq_sequence *sequence,
                       rq_error *error) {
    const rq_genre *genre = &rq_genres[page->number % RQ_GENRES];
    const size_t usual_texts = rq_ceil_div(self->window, genre->length + USUAL_START_TOKENS);
    const size_t turn = page->number / RQ_GENRES * usual_texts + page->texts++;
    rq_arena arena = {0};
    const bool ok =
        append_start(self, page, genre, genre->starts[turn % genre->count], &arena, error);
    rq_arena_free(&arena);
    if (!ok || page->count == page->size)
        return ok;
    const rq_request request = {{page->ids, page->count},
                                self->engine.stops,
                                rq_min(genre->length, page->size - page->count),
                                sampling,
                                .seed = (uint64_t)page->number << 32 | page->texts};
    return rq_sequence_start(sequence, &request, error);
}

static bool is_looping(rq_tokens text) {
    size_t repeats = 0;
    for (size_t i = 0; i + LOOP_TOKENS < text.count; i++)
        repeats += memcmp(text.ids + i, text.ids + text.count - LOOP_TOKENS,
                          LOOP_TOKENS * sizeof *text.ids) == 0;
    return repeats >= LOOP_REPEATS;
}

/* Takes the text of a sequence that has ended, with the token that ended it. */
static void finish_text(struct page *page, rq_sequence *sequence) {
    if (sequence->end == RQ_NOT_ENDED && is_looping(rq_sequence_reply(sequence)))
        sequence->end = RQ_ENDED_EARLY;
    if (sequence->end == RQ_NOT_ENDED)
        return;
    append(page, rq_sequence_reply(sequence));
    if (sequence->end == RQ_ENDED_BY_TOKEN)
        append(page, (rq_tokens){&sequence->choice, 1});
}

/* Gives a sequence that has ended its next text, on its own page or a new one, if any is left. */
static bool keep_busy(struct author *self, struct page *page, rq_sequence *sequence,
                      rq_error *error) {
    while (sequence->end != RQ_NOT_ENDED) {
        if (page->count == page->size) {
            const size_t first = self->next_window * self->window;
            if (first >= self->text.count)
                return true;
            *page = (struct page){self->next_window++, .ids = self->text.ids + first,
                                  .size = rq_min(self->window, self->text.count - first)};
        }
        if (!start_text(self, page, sequence, error))
            return false;
    }
    return true;
}

static size_t count_unwritten(const struct author *self) {
    size_t count = self->text.count - rq_min(self->next_window * self->window, self->text.count);
    for (size_t i = 0; i < self->batch; i++)
        if (self->sequences[i]->end == RQ_NOT_ENDED)
            count += self->pages[i].size - self->sequences[i]->tokens.count;
    return count;
}

static bool write_windows(struct author *self, const rq_observer *observer, rq_error *error) {
    rq_progress progress =
        rq_progress_begin(observer, "writing", self->text.count * sizeof(int32_t));
    for (;;) {
        for (size_t i = 0; i < self->batch; i++)
            if (!keep_busy(self, &self->pages[i], self->sequences[i], error))
                return false;
        const size_t left = count_unwritten(self);
        if (!rq_progress_add(&progress, progress.total - left * sizeof(int32_t) - progress.done,
                             error))
            return false;
        if (!left)
            return true;
        if (!rq_sequences_step(self->sequences, self->batch, error))
            return false;
        for (size_t i = 0; i < self->batch; i++)
            finish_text(&self->pages[i], self->sequences[i]);
    }
}

static bool can_chat(struct author *self, const rq_observer *observer) {
    rq_error why;
    if (ask(self, "Hello", &self->arena, &(rq_tokens){0}, &why))
        return true;
    if (self->engine.chat.templates.count || self->engine.why_no_chat.status)
        rq_warn(observer, "the model writes without its chat template: %s", why.message);
    return false;
}

static bool open_author(struct author *self, const rq_checkpoint *source, const rq_backend *gpu,
                        const rq_observer *observer, rq_error *error) {
    const rq_backend *backend = gpu ? gpu : &rq_cpu_backend;
    if (!rq_narrow(&self->narrowed, source, backend, &self->arena, error) ||
        !rq_engine_open(&self->engine, &self->narrowed, &(rq_load_choices){.context = self->window},
                        error) ||
        !rq_engine_tokenizer(&self->engine, error))
        return false;
    rq_model *model = self->engine.model;
    self->chats = can_chat(self, observer);
    self->batch = choose_batch(model, self->text.count);
    rq_note(observer, "the model writes %zu tokens to calibrate on, which takes %s %s%s",
            self->text.count, gpu ? "less than the" : "about",
            rq_duration_label(rq_forecast_writing(model, self->text.count)).text,
            gpu ? " that the CPU would" : "");
    if (!rq_model_load(model, backend, observer, error))
        return false;
    for (size_t i = 0; i < self->batch; i++)
        if (!(self->sequences[i] = rq_sequence_open(model, error)))
            return false;
    return true;
}

bool rq_write_text(rq_tokens text, size_t window, const rq_checkpoint *source,
                   const rq_backend *gpu, const rq_observer *observer, rq_error *error) {
    struct author self = {.text = text, .window = window};
    const bool ok =
        open_author(&self, source, gpu, observer, error) && write_windows(&self, observer, error);
    for (size_t i = 0; i < self.batch; i++)
        rq_sequence_close(self.sequences[i]);
    rq_engine_close(&self.engine);
    rq_arena_free(&self.arena);
    return ok;
}
