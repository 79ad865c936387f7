#include "verify/ablation.h"

#include <string.h>

#include "quant/stats.h"

/* Where in the text a token of the sample stands. */
static size_t place_of(const rq_ablation *ablation, size_t token) {
    const size_t available = rq_ceil_div(ablation->text.tokens.count, ablation->text.window);
    const size_t window = token / ablation->sample.window * available / ablation->windows;
    return window * ablation->text.window + token % ablation->sample.window;
}

bool rq_ablation_begin(rq_ablation *ablation, rq_streamer *source, rq_streamer *other,
                       const rq_corpus *text, size_t windows, rq_arena *arena, rq_error *error) {
    const size_t span = rq_min(text->window, RQ_SAMPLE_WINDOW);
    windows = rq_min(windows, rq_ceil_div(text->tokens.count, text->window));
    *ablation = (rq_ablation){source, other, *text, {.window = span}, .windows = windows};
    const size_t last = (windows - 1) * span;
    const size_t count = last + rq_min(span, text->tokens.count - place_of(ablation, last));
    const size_t size = ablation->stream_size =
        count * rq_stream_width(rq_streamer_architecture(source));

    int32_t *ids = rq_arena_alloc(arena, count, sizeof *ids, error);
    float *streams = rq_arena_buffer(arena, 3 * size, sizeof(float), error);
    if (!ids || !streams)
        return false;
    for (size_t t = 0; t < count; t++)
        ids[t] = text->tokens.ids[place_of(ablation, t)];
    ablation->sample.tokens = (rq_tokens){ids, count};
    ablation->before = streams;
    ablation->after = streams + size;
    ablation->ablated = streams + 2 * size;
    return true;
}

void rq_ablation_gather(const rq_ablation *ablation, const float *whole, float *sample) {
    const size_t row = rq_stream_width(rq_streamer_architecture(ablation->source));
    for (size_t t = 0; t < ablation->sample.tokens.count; t++)
        memcpy(sample + t * row, whole + place_of(ablation, t) * row, row * sizeof(float));
}

static bool embed(const rq_ablation *ablation, float *stream, rq_error *error) {
    const rq_corpus *sample = &ablation->sample;
    return rq_streamer_embed(ablation->source, sample->tokens.ids, sample->tokens.count,
                             sample->window, stream, error);
}

static bool run_block(const rq_ablation *ablation, rq_blocks block, rq_batch batch, float *stream,
                      rq_error *error) {
    batch.count = ablation->sample.tokens.count;
    batch.stream = memcpy(stream, ablation->before, ablation->stream_size * sizeof(float));
    return rq_streamer_run(ablation->source, block, &batch, ablation->sample.window, error);
}

/* Some tensors change only what the tokens carry to later layers. */
static double find_effect(const rq_ablation *ablation) {
    const rq_architecture *a = rq_streamer_architecture(ablation->source);
    const size_t count = ablation->sample.tokens.count, row = rq_stream_width(a);
    const float *after = ablation->after, *ablated = ablation->ablated;
    return (rq_relative_error(after, ablated, count, a->hidden, row) +
            rq_relative_error(after + a->hidden, ablated + a->hidden, count, a->carried, row)) /
           (double)count;
}

bool rq_ablation_embed(rq_ablation *ablation, rq_error *error) {
    return embed(ablation, ablation->after, error);
}

bool rq_ablation_advance(rq_ablation *ablation, rq_blocks block, rq_batch batch, rq_error *error) {
    memcpy(ablation->before, ablation->after, ablation->stream_size * sizeof(float));
    return run_block(ablation, block, batch, ablation->after, error);
}

bool rq_ablate_embedding(rq_ablation *ablation, size_t slot, double *effect, rq_error *error) {
    const rq_streamer *other = ablation->other;
    const rq_tensor **stand_in = &ablation->source->stand_ins[slot];
    *stand_in = other->stand_ins[slot] ? other->stand_ins[slot] : other->slots[slot].tensor;
    const bool ok = embed(ablation, ablation->ablated, error);
    *stand_in = NULL;
    *effect = find_effect(ablation);
    return ok;
}

bool rq_ablate(rq_ablation *ablation, rq_blocks block, size_t slot, double *effect,
               rq_error *error) {
    rq_streamer_exchange(ablation->source, ablation->other, slot);
    const bool ok = run_block(ablation, block, (rq_batch){0}, ablation->ablated, error);
    rq_streamer_exchange(ablation->source, ablation->other, slot);
    *effect = find_effect(ablation);
    return ok;
}
