#include "runtime/speech/speak.h"

#include "runtime/speech/draw.h"
#include "runtime/speech/pass.h"

/* A semantic token that is among the latest is drawn once more, even by a greedy run, which keeps
 * the speech from sticking on one sound. */
enum { REDRAW_WINDOW = 16 };
static const rq_sampling redrawing = {.temperature = 1, .top_k = 30, .top_p = 0.95f};

struct speaking {
    const rq_tower *tower;
    rq_speech *speech;
    rq_speech_pass pass;
    rq_random random;
    rq_candidate *candidates;
    rq_error *error;
};

static bool hear(struct speaking *work, size_t position, size_t count) {
    work->pass.frames = work->speech->frames.items + position;
    work->pass.position = position;
    work->pass.count = count;
    return rq_speech_backbone(&work->pass, work->error);
}

/* The tower attends along time, so it must see the prompt too. The last frame is left to be the
 * first that is continued. */
static bool fill_caches(struct speaking *work) {
    const size_t end = work->speech->prompt_length - 1, step = work->tower->backend->max_batch;
    bool ok = true;
    for (size_t position = 0; ok && position < end; position += step) {
        ok = hear(work, position, rq_min(step, end - position));
        for (size_t i = 0; ok && i < work->tower->architecture.layers; i++)
            ok = rq_speech_layer(&work->pass, i, work->error);
    }
    return ok;
}

static bool draw(struct speaking *work, const float *logits, size_t count,
                 const rq_sampling *sampling, int32_t *row) {
    *row =
        rq_speech_draw(logits, count, sampling, rq_random_uniform(&work->random), work->candidates);
    return *row >= 0 || rq_fail(work->error,
                                "%s: the logits at position %zu are not finite; requant-verify "
                                "looks for the cause in the weights",
                                work->tower->backbone->checkpoint->path, work->pass.position);
}

static bool is_recent(const struct speaking *work, int32_t token) {
    const size_t end = work->pass.position + 1;
    for (size_t i = end - rq_min(end, REDRAW_WINDOW); i < end; i++)
        if (work->speech->frames.items[i].token == token)
            return true;
    return false;
}

/* The head's first row is the end, which leaves a code of -1. */
static bool draw_token(struct speaking *work, float *logits, rq_frame *next) {
    const rq_head_tokens *tokens = &work->tower->tokens;
    int32_t row;
    if (!rq_speech_token_logits(&work->pass, logits, work->error) ||
        !draw(work, logits, tokens->count, &work->speech->sampling, &row))
        return false;
    if (row && is_recent(work, (int32_t)rq_head_token(tokens, (size_t)row)) &&
        !draw(work, logits, tokens->count, &redrawing, &row))
        return false;
    *next = (rq_frame){(int32_t)rq_head_token(tokens, (size_t)row), {row - 1}};
    return true;
}

static bool draw_codes(struct speaking *work, float *logits, rq_frame *next) {
    const rq_tower *tower = work->tower;
    int32_t *code = next->codes + 1;
    for (size_t i = 0; i < tower->architecture.layers; i++) {
        if (!rq_speech_layer(&work->pass, i, work->error))
            return false;
        if (!tower->layers[i].head)
            continue;
        if (!rq_speech_code_logits(&work->pass, i, logits, work->error) ||
            !draw(work, logits, tower->codebook_size, &work->speech->sampling, code++))
            return false;
        logits += tower->codebook_size;
    }
    return true;
}

static float *room_for_logits(struct speaking *work) {
    rq_speech *speech = work->speech;
    const size_t count = rq_logits_per_frame(work->tower);
    const size_t row = speech->keeps_logits ? speech->frames.count - speech->prompt_length : 0;
    if (row || !speech->logits)
        speech->logits =
            rq_arena_grow(&speech->arena, speech->logits, row, count * sizeof(float), work->error);
    return speech->logits ? speech->logits + row * count : NULL;
}

static bool add_frame(struct speaking *work) {
    rq_speech *speech = work->speech;
    rq_frames *frames = &speech->frames;
    const size_t last = frames->count - 1;
    float *logits = room_for_logits(work);
    if (!logits || !rq_frames_add(frames, (rq_frame){0}, &speech->arena, work->error))
        return false;
    rq_frame *next = &frames->items[last + 1];
    if (!hear(work, last, 1) || !draw_token(work, logits, next))
        return false;
    if (next->codes[0] >= 0)
        return draw_codes(work, logits + work->tower->tokens.count, next);
    frames->count--;
    speech->end = RQ_ENDED_BY_TOKEN;
    return true;
}

static bool speak(struct speaking *work) {
    rq_speech *speech = work->speech;
    const double started = rq_now();
    if (!fill_caches(work))
        return false;
    const double filled = rq_now();
    size_t steps = 0;
    while (speech->end == RQ_NOT_ENDED)
        if (steps == speech->max_frames)
            speech->end = RQ_ENDED_BY_LENGTH;
        else if (speech->frames.count == work->tower->backbone->context)
            speech->end = RQ_ENDED_BY_CONTEXT;
        else if (add_frame(work))
            steps++;
        else
            return false;
    speech->rates = (rq_rates){(double)(speech->prompt_length - 1) / (filled - started),
                               steps ? (double)steps / (rq_now() - filled) : NAN};
    return true;
}

bool rq_speak(const rq_tower *tower, rq_speech *speech, rq_error *error) {
    struct speaking work = {tower, speech, .random = {speech->seed}, .error = error};
    speech->prompt_length = speech->frames.count;
    const bool ok = rq_speech_pass_open(&work.pass, tower, error) &&
                    (work.candidates = rq_arena_alloc(&work.pass.arena, tower->tokens.count,
                                                      sizeof *work.candidates, error)) &&
                    speak(&work);
    rq_speech_pass_close(&work.pass);
    return ok;
}
