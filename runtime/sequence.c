#include "runtime/sequence.h"

#include <string.h>

static size_t seen_words(const rq_model *model) {
    return (model->architecture.candidates + 31) / 32;
}

static bool allocate(rq_sequence *sequence, rq_error *error) {
    rq_model *model = sequence->model;
    rq_arena *arena = &sequence->arena;
    /* A full context still predicts one more token. */
    sequence->tokens.ids = rq_arena_alloc(arena, model->context + 1, sizeof(int32_t), error);
    sequence->seen = rq_arena_alloc(arena, seen_words(model), sizeof(uint32_t), error);
    if (!sequence->tokens.ids || !sequence->seen)
        return false;
    sequence->cache = model->backend->open_cache(model->device, error);
    return sequence->cache;
}

rq_sequence *rq_sequence_open(rq_model *model, rq_error *error) {
    rq_arena arena = {0};
    rq_sequence *sequence = rq_arena_alloc(&arena, 1, sizeof *sequence, error);
    if (!sequence)
        return NULL;
    *sequence = (rq_sequence){arena, model, .end = RQ_ENDED_EARLY};
    if (allocate(sequence, error))
        return sequence;
    rq_sequence_close(sequence);
    return NULL;
}

void rq_sequence_close(rq_sequence *sequence) {
    if (!sequence)
        return;
    if (sequence->cache)
        sequence->model->backend->close_cache(sequence->model->device, sequence->cache);
    rq_arena_free(&sequence->arena);
}

static void set_bit(uint32_t *bits, size_t index) {
    bits[index / 32] |= UINT32_C(1) << index % 32;
}

/* A partial head has one row for the end of text, and then a run of consecutive tokens. */
static void mark_seen(rq_sequence *sequence, int32_t id) {
    const int32_t *tokens = sequence->model->weights.candidates;
    const size_t rows = sequence->model->architecture.candidates;
    if (!tokens && (size_t)id < rows)
        set_bit(sequence->seen, (size_t)id);
    if (tokens && id == tokens[0])
        set_bit(sequence->seen, 0);
    if (tokens && id >= tokens[1] && id <= tokens[rows - 1])
        set_bit(sequence->seen, 1 + (size_t)(id - tokens[1]));
}

static void append(rq_sequence *sequence, int32_t id) {
    sequence->tokens.ids[sequence->tokens.count++] = id;
    mark_seen(sequence, id);
}

/* The prompt's last token always runs, for its logits. Attention can go back to any position, but a
 * delta net's state has all tokens mixed in, so it can only go on. */
size_t rq_sequence_reusable(const rq_sequence *sequence, const rq_request *request) {
    size_t most = rq_min(sequence->cached, request->prompt.count - 1);
    if (request->logit_rows)
        most = rq_min(most, request->skipped_rows);
    size_t shared = 0;
    while (shared < most && sequence->tokens.ids[shared] == request->prompt.ids[shared])
        shared++;
    return sequence->model->architecture.delta.layers && shared < sequence->cached ? 0 : shared;
}

bool rq_sequence_start(rq_sequence *sequence, const rq_request *request, rq_error *error) {
    const rq_tokens prompt = request->prompt;
    sequence->end = RQ_ENDED_EARLY;
    if (!prompt.count)
        return rq_fail_usage(error, "the prompt is empty");
    if (!rq_model_accepts(sequence->model, prompt.ids, prompt.count, 0, error))
        return false;

    sequence->cached = sequence->reused = rq_sequence_reusable(sequence, request);
    sequence->tokens.count = 0;
    memset(sequence->seen, 0, seen_words(sequence->model) * sizeof *sequence->seen);
    for (size_t i = 0; i < prompt.count; i++)
        append(sequence, prompt.ids[i]);

    const float penalty = request->sampling.repetition_penalty;
    sequence->request = *request;
    sequence->request.prompt.ids = sequence->tokens.ids;
    sequence->request.sampling.seen = penalty == 0 || penalty == 1 ? NULL : sequence->seen;
    sequence->random = (rq_random){request->seed};
    sequence->end = RQ_NOT_ENDED;
    return true;
}

rq_tokens rq_sequence_reply(const rq_sequence *sequence) {
    const size_t asked = sequence->request.prompt.count;
    return (rq_tokens){sequence->tokens.ids + asked, sequence->tokens.count - asked};
}

enum takes { REPLIES = 1, PROMPTS = 2 };

/* A batch as it is filled. */
typedef struct step {
    rq_batch batch;
    enum takes takes;
    size_t room;
    int32_t *tokens;
    rq_segment *segments;
    rq_sequence **owners; /* of each segment */
    bool wants_logits;
} step;

static size_t count_pending(const step *self, const rq_sequence *sequence) {
    const enum takes kind = sequence->cached < sequence->request.prompt.count ? PROMPTS : REPLIES;
    const bool is_taken = sequence->end == RQ_NOT_ENDED && self->takes & kind;
    return is_taken ? sequence->tokens.count - sequence->cached : 0;
}

static void add_segment(step *self, rq_sequence *sequence) {
    rq_batch *batch = &self->batch;
    const size_t count = rq_min(count_pending(self, sequence), self->room - batch->count);
    if (!count)
        return;
    rq_segment segment = {.cache = sequence->cache, .count = count, .position = sequence->cached};
    /* One draw for each token, so that a seed gives one text whatever shares its batches. */
    if (count == count_pending(self, sequence)) {
        segment.next = &sequence->choice;
        segment.sampling = sequence->request.sampling;
        segment.draw = (float)(rq_random_bits(&sequence->random) >> 40) * 0x1p-24f;
    }
    memcpy(self->tokens + batch->count, sequence->tokens.ids + sequence->cached,
           count * sizeof *self->tokens);
    batch->count += count;
    self->owners[batch->segment_count] = sequence;
    self->segments[batch->segment_count++] = segment;
    self->wants_logits |= sequence->cached < sequence->request.logit_rows &&
                          sequence->cached + count > sequence->request.skipped_rows;
}

/* Decoding goes first, so that a long prompt holds up no reply. */
static bool fill(step *self, rq_sequence *const *sequences, size_t count, rq_arena *arena,
                 rq_error *error) {
    for (size_t i = 0; i < count; i++)
        self->room += count_pending(self, sequences[i]);
    self->room = rq_min(self->room, sequences[0]->model->backend->max_batch);
    self->batch.tokens = self->tokens = rq_arena_alloc(arena, self->room, sizeof(int32_t), error);
    self->batch.segments = self->segments = rq_arena_alloc(arena, count, sizeof(rq_segment), error);
    self->owners = rq_arena_alloc(arena, count, sizeof(rq_sequence *), error);
    if (!self->tokens || !self->segments || !self->owners)
        return false;
    for (size_t i = 0; i < count; i++)
        if (count_pending(self, sequences[i]) == 1)
            add_segment(self, sequences[i]);
    for (size_t i = 0; i < count; i++)
        if (count_pending(self, sequences[i]) > 1)
            add_segment(self, sequences[i]);
    return true;
}

static bool is_stop(const rq_request *request, int32_t id) {
    for (size_t i = 0; i < request->stops.count; i++)
        if (request->stops.ids[i] == id)
            return true;
    return false;
}

static rq_end take_choice(rq_sequence *sequence) {
    const rq_request *request = &sequence->request;
    if (!request->max_tokens)
        return RQ_ENDED_BY_LENGTH;
    if (is_stop(request, sequence->choice))
        return RQ_ENDED_BY_TOKEN;
    append(sequence, sequence->choice);
    if (rq_sequence_reply(sequence).count == request->max_tokens)
        return RQ_ENDED_BY_LENGTH;
    return sequence->tokens.count > sequence->model->context ? RQ_ENDED_BY_CONTEXT : RQ_NOT_ENDED;
}

static void hand_out(const step *self, size_t vocabulary) {
    for (size_t s = 0, row = 0; s < self->batch.segment_count; row += self->segments[s++].count) {
        const rq_segment *segment = &self->segments[s];
        rq_sequence *sequence = self->owners[s];
        const rq_request *request = &sequence->request;
        const size_t first = rq_max(segment->position, request->skipped_rows);
        const size_t end = rq_min(segment->position + segment->count, request->logit_rows);
        if (first < end)
            request->on_logits(request->context,
                               self->batch.logits + (row + first - segment->position) * vocabulary,
                               (end - first) * vocabulary);
        sequence->cached += segment->count;
        if (segment->next)
            sequence->end = take_choice(sequence);
    }
}

static bool run(step *self, rq_model *model, rq_arena *arena, rq_error *error) {
    const size_t vocabulary = model->architecture.vocabulary;
    rq_batch *batch = &self->batch;
    if (self->wants_logits &&
        !(batch->logits = rq_arena_buffer(arena, batch->count, vocabulary * sizeof(float), error)))
        return false;
    if (!rq_model_run(model, batch, error))
        return false;
    hand_out(self, vocabulary);
    return true;
}

static bool step_with(enum takes takes, rq_sequence *const *sequences, size_t count,
                      rq_error *error) {
    rq_arena arena = {0};
    step self = {.batch.all_prompts = takes == PROMPTS, .takes = takes};
    bool ok = fill(&self, sequences, count, &arena, error);
    if (ok && self.batch.count)
        ok = run(&self, sequences[0]->model, &arena, error);
    for (size_t s = 0; !ok && s < self.batch.segment_count; s++) {
        self.owners[s]->end = RQ_ENDED_EARLY;
        self.owners[s]->cached = 0;
    }
    rq_arena_free(&arena);
    return ok;
}

bool rq_sequences_step(rq_sequence *const *sequences, size_t count, rq_error *error) {
    if (!count)
        return true;
    const rq_model *model = sequences[0]->model;
    if (model->backend->keeps_prompts_apart && model->backend->keeps_prompts_apart(model->device))
        return step_with(REPLIES, sequences, count, error) &&
               step_with(PROMPTS, sequences, count, error);
    return step_with(REPLIES | PROMPTS, sequences, count, error);
}
