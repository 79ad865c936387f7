#include "runtime/speech/prompt.h"

#include <stdio.h>
#include <string.h>

#include "formats/npy.h"

#define TAG_START "<|speaker"
#define INSTRUCTION "convert the provided text to speech"

enum { SPEAKERS = 16 };

bool rq_voice_read(rq_voice *voice, const rq_tower *tower, const char *path, rq_arena *arena,
                   rq_error *error) {
    const size_t books = tower->codebooks, context = tower->backbone->context;
    rq_npy_integers codes;
    if (!rq_npy_read_integers(&codes, path, context * books, arena, error))
        return false;
    if (!codes.rows || codes.cols != books)
        return rq_fail(error,
                       "%s: it is [%zu, %zu], and a voice is one or more frames of %zu codes", path,
                       codes.rows, codes.cols, books);
    for (size_t row = 0; row < codes.rows; row++) {
        rq_frame frame = {0};
        for (size_t i = 0; i < books; i++) {
            const int64_t code = codes.values[row * books + i];
            if (code < 0 || (uint64_t)code >= tower->codebook_size)
                return rq_fail(error, "%s: frame %zu has a code that is not from 0 to %zu", path,
                               row, tower->codebook_size - 1);
            frame.codes[i] = (int32_t)code;
        }
        frame.token = (int32_t)tower->tokens.first_semantic + frame.codes[0];
        if (!rq_frames_add(&voice->frames, frame, arena, error))
            return false;
    }
    return true;
}

bool rq_speech_add_tokens(rq_frames *prompt, const rq_tower *tower, rq_tokens tokens,
                          rq_arena *arena, rq_error *error) {
    if (!rq_model_accepts(tower->backbone, tokens.ids, tokens.count, prompt->count, error))
        return false;
    for (size_t i = 0; i < tokens.count; i++) {
        if (rq_is_semantic(tower, tokens.ids[i]))
            return rq_fail_usage(error, "token %d is semantic; give its whole frame with --voice",
                                 tokens.ids[i]);
        if (!rq_frames_add(prompt, (rq_frame){.token = tokens.ids[i]}, arena, error))
            return false;
    }
    return true;
}

/* After a failure, writing does nothing more, so that the template reads straight through. */
struct writer {
    rq_frames *prompt;
    const rq_tower *tower;
    const rq_engine *engine;
    rq_arena *arena;
    rq_error *error;
    bool ok;
};

/* Each piece is tokenized apart, as it was in training. */
static void add_text(struct writer *w, const char *text) {
    rq_tokens tokens;
    w->ok = w->ok &&
            (text = rq_escape_controls(&w->engine->chat.controls, RQ_FROM_OTHER, text, w->arena,
                                       w->error)) &&
            rq_tokenize_prompt(w->engine->tokenizer, text, strlen(text), false, w->arena, &tokens,
                               w->error) &&
            rq_speech_add_tokens(w->prompt, w->tower, tokens, w->arena, w->error);
}

static void add_control(struct writer *w, const char *spelling) {
    rq_tokens tokens;
    w->ok = w->ok &&
            rq_tokenize(w->engine->tokenizer, spelling, strlen(spelling), false, w->arena, &tokens,
                        w->error) &&
            (tokens.count == 1 || rq_fail(w->error, "%s: its tokenizer has no token %s",
                                          w->engine->chat.path, spelling)) &&
            rq_speech_add_tokens(w->prompt, w->tower, tokens, w->arena, w->error);
}

/* Returns the length of the tag that the text starts with. */
static size_t add_tag(struct writer *w, const char *text) {
    char tag[32];
    for (int speaker = 0; speaker < SPEAKERS; speaker++) {
        snprintf(tag, sizeof tag, TAG_START ":%d|>", speaker);
        if (rq_starts_with(text, tag)) {
            add_control(w, tag);
            return strlen(tag);
        }
    }
    w->ok = w->ok && rq_fail_usage(w->error, "a speaker is " TAG_START ":N|>, with N from 0 to %d",
                                   SPEAKERS - 1);
    return 0;
}

/* Words that do not start with a speaker are the first speaker's. */
static void add_words(struct writer *w, const char *words, const char *ending) {
    const char *start = words + strspn(words, " \t\n\v\f\r");
    w->ok = w->ok && (*start || rq_fail_usage(w->error, "a text to speak, or a voice's, is empty"));
    if (!w->ok)
        return;
    char *rest = rq_starts_with(start, TAG_START)
                     ? rq_arena_printf(w->arena, w->error, "%s%s", start, ending)
                     : rq_arena_printf(w->arena, w->error, TAG_START ":0|> %s%s", words, ending);
    w->ok = rest;
    while (w->ok && rest) {
        const char *piece = rest + add_tag(w, rest);
        if ((rest = strstr(piece, TAG_START)))
            *rest = 0;
        add_text(w, piece);
        if (rest)
            *rest = *TAG_START;
    }
}

static void begin_turn(struct writer *w, const char *role) {
    add_control(w, "<|im_start|>");
    add_text(w, role);
}

static void end_turn(struct writer *w) {
    add_control(w, "<|im_end|>");
    add_text(w, "\n");
}

static void add_voice(struct writer *w, const rq_voice *voice) {
    add_text(w, "\n\n[Reference 1]\nText: ");
    add_words(w, voice->transcript, "\nSpeech: ");
    for (size_t i = 0; w->ok && i < voice->frames.count; i++)
        w->ok = rq_frames_add(w->prompt, voice->frames.items[i], w->arena, w->error);
}

bool rq_speech_add_prompt(rq_frames *prompt, const rq_tower *tower, const rq_engine *engine,
                          const char *text, const rq_voice *voice, rq_arena *arena,
                          rq_error *error) {
    struct writer *w = &(struct writer){prompt, tower, engine, arena, error, true};
    w->ok = rq_engine_tokenizer(engine, error) && rq_engine_chat(engine, error);
    begin_turn(w, "system\n");
    add_text(w, voice ? INSTRUCTION " reference to the following:" : INSTRUCTION);
    if (voice)
        add_voice(w, voice);
    end_turn(w);
    begin_turn(w, "user\n");
    add_words(w, text, "");
    end_turn(w);
    begin_turn(w, "assistant\n");
    add_control(w, "<|voice|>");
    return w->ok;
}
