#include "verify/passes.h"

#include <string.h>

#include "verify/probe.h"

/* A longer text goes through in rounds, so that the streams do not grow with it. */
enum { ROUND_TOKENS = 16384 };

struct passes {
    const rq_pair *pair;
    rq_model_error *found;
    rq_scored_positions *scored;
    rq_progress progress;

    /* Of a round. */
    rq_corpus corpus;
    size_t start;
    rq_batch source, model;
    int32_t *targets;
    rq_probe *probe; /* in the first round alone */
};

static size_t count_rerouted(const struct passes *passes) {
    const size_t routes = rq_streamer_architecture(passes->pair->source)->mixture.routes;
    size_t rerouted = 0;
    for (size_t t = 0; t < passes->corpus.tokens.count; t++) {
        const rq_route *a = passes->source.routes + t * routes;
        const rq_route *b = passes->model.routes + t * routes;
        size_t shared = 0;
        for (size_t i = 0; i < routes * routes; i++)
            shared += a[i / routes].expert == b[i % routes].expert;
        rerouted += shared != routes;
    }
    return rerouted;
}

static uint64_t bytes_of(const rq_streamer *streamer, rq_slot_range slots) {
    uint64_t bytes = 0;
    for (size_t i = slots.first; i < slots.end; i++)
        bytes += rq_slot_bytes(&streamer->slots[i]);
    return bytes;
}

static bool pass_layer(struct passes *passes, size_t layer, rq_error *error) {
    const rq_pair *pair = passes->pair;
    const rq_corpus *corpus = &passes->corpus;
    const rq_architecture *a = rq_streamer_architecture(pair->source);
    if (!rq_streamer_load_layer(pair->source, layer, RQ_BOTH_BLOCKS, error) ||
        !rq_streamer_load_layer(pair->model, layer, RQ_BOTH_BLOCKS, error))
        return false;
    if (passes->probe && !rq_probe_layer(passes->probe, error))
        return false;
    if (!rq_streamer_run(pair->source, RQ_BOTH_BLOCKS, &passes->source, corpus->window, error) ||
        !rq_streamer_run(pair->model, RQ_BOTH_BLOCKS, &passes->model, corpus->window, error))
        return false;

    rq_layer_error *sums = &passes->found->layers[layer];
    sums->drift += rq_relative_error(passes->source.stream, passes->model.stream,
                                     corpus->tokens.count, a->hidden);
    if ((sums->routed = a->kinds[layer].mixture))
        sums->rerouted += (double)count_rerouted(passes);
    return rq_progress_add(&passes->progress, bytes_of(pair->source, pair->source->loaded), error);
}

/* Moves the scored positions to the front of both streams, so that the heads take only those. */
static bool predict(struct passes *passes, rq_error *error) {
    const rq_pair *pair = passes->pair;
    const rq_corpus *corpus = &passes->corpus;
    const size_t hidden = rq_streamer_architecture(pair->source)->hidden;
    rq_scored_positions *scored = passes->scored;
    float *const streams[] = {passes->source.stream, passes->model.stream};
    size_t count = 0;
    for (size_t t = 0; t + 1 < corpus->tokens.count; t++) {
        if (t % corpus->window < passes->found->skip || (t + 1) % corpus->window == 0)
            continue;
        for (size_t i = 0; i < RQ_COUNT(streams); i++)
            memmove(streams[i] + count * hidden, streams[i] + t * hidden, hidden * sizeof(float));
        scored->indices[scored->count + count] = passes->start + t;
        passes->targets[count++] = corpus->tokens.ids[t + 1];
    }
    const rq_ending endings[] = {
        {pair->source, streams[0], .predictions = scored->source + scored->count},
        {pair->model, streams[1], .predictions = scored->model + scored->count},
    };
    scored->count += count;
    if (!rq_compare_heads(endings, RQ_COUNT(endings), passes->targets, count, NULL, error))
        return false;
    return rq_progress_add(&passes->progress, bytes_of(pair->source, pair->source->prediction),
                           error);
}

static bool embed(const rq_corpus *corpus, rq_streamer *streamer, rq_batch *batch,
                  rq_error *error) {
    batch->count = corpus->tokens.count;
    if (rq_streamer_embed(streamer, corpus->tokens.ids, batch->count, corpus->window, batch->stream,
                          error))
        return true;
    if (error->status == RQ_BAD_USAGE) /* a token past the vocabulary is the tokenizer's fault */
        error->status = RQ_BAD_INPUT;
    return rq_fail_in(error, "%s", streamer->model->checkpoint->path);
}

static bool pass_round(struct passes *passes, rq_error *error) {
    const rq_pair *pair = passes->pair;
    if (!embed(&passes->corpus, pair->source, &passes->source, error) ||
        !embed(&passes->corpus, pair->model, &passes->model, error))
        return false;
    if (passes->probe && !rq_probe_embedding(passes->probe, error))
        return false;
    for (size_t layer = 0; layer < passes->found->layer_count; layer++)
        if (!pass_layer(passes, layer, error))
            return false;
    if (passes->probe && !rq_probe_prediction(passes->probe, passes->model.stream, error))
        return false;
    return predict(passes, error);
}

static bool allocate_batch(rq_batch *batch, const rq_architecture *a, size_t tokens,
                           rq_arena *arena, rq_error *error) {
    return (batch->stream = rq_arena_buffer(arena, tokens, a->hidden * sizeof(float), error)) &&
           (!a->mixture.routes || (batch->routes = rq_arena_alloc(arena, tokens * a->mixture.routes,
                                                                  sizeof(rq_route), error)));
}

bool rq_run_passes(const rq_pair *pair, const rq_corpus *corpus, rq_scored_positions *scored,
                   rq_arena *arena, rq_error *error) {
    const rq_architecture *a = rq_streamer_architecture(pair->source);
    const size_t tokens = corpus->tokens.count;
    const size_t round = rq_min(rq_round_up(ROUND_TOKENS, corpus->window), tokens);
    *scored = (rq_scored_positions){
        .indices = rq_arena_alloc(arena, tokens, sizeof(size_t), error),
        .source = rq_arena_alloc(arena, tokens, sizeof(rq_prediction), error),
        .model = rq_arena_alloc(arena, tokens, sizeof(rq_prediction), error),
    };
    struct passes passes = {
        pair,
        pair->report->model,
        scored,
        .corpus = {{corpus->tokens.ids, round}, .window = corpus->window},
        .targets = rq_arena_alloc(arena, round, sizeof(int32_t), error),
    };
    if (!scored->indices || !scored->source || !scored->model || !passes.targets ||
        !allocate_batch(&passes.source, a, round, arena, error) ||
        !allocate_batch(&passes.model, a, round, arena, error) ||
        !(passes.probe = rq_probe_open(pair, &passes.corpus, arena, error)))
        return false;

    const rq_slot_range after_embedding = {pair->source->embedding.end,
                                           pair->source->prediction.end};
    const uint64_t bytes = bytes_of(pair->source, after_embedding);
    passes.progress =
        rq_progress_begin(pair->observer, "running", bytes * rq_ceil_div(tokens, round));
    for (; passes.start < tokens; passes.start += round, passes.probe = NULL) {
        passes.corpus.tokens =
            (rq_tokens){corpus->tokens.ids + passes.start, rq_min(round, tokens - passes.start)};
        if (!pass_round(&passes, error))
            return false;
    }
    for (size_t i = 0; i < a->layers; i++) {
        rq_layer_error *layer = &passes.found->layers[i];
        layer->drift = sqrt(layer->drift / (double)tokens);
        layer->rerouted /= (double)tokens;
    }
    return true;
}
