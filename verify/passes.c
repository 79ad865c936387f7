#include "verify/passes.h"

#include <string.h>

#include "verify/precision.h"
#include "verify/probe.h"

/* More tokens than this go through in several rounds, so that the streams do not grow with them. */
enum { ROUND_TOKENS = 16384 };

/* Whole windows of one text. Short texts share a round, and so the loading of each layer. */
struct passage {
    size_t text, start;
    rq_corpus corpus;

    /* During its round. */
    rq_batch *batches; /* by lane */
    rq_probe *probe;   /* of a text's first passage, unless nothing is ranked */
};

struct passes {
    const rq_lanes *lanes;
    const rq_architecture *architecture;
    rq_scored_text *texts;
    rq_progress progress;
    struct passage *passages, *passages_end;
    struct passage *round, *round_end;
};

static rq_model_error *findings(const struct passes *passes, size_t lane, size_t text) {
    return &passes->lanes->all[lane].report->texts[text];
}

static uint64_t bytes_of(const rq_streamer *streamer, rq_slot_range slots) {
    uint64_t bytes = 0;
    for (size_t i = slots.first; i < slots.end; i++)
        bytes += rq_slot_bytes(&streamer->slots[i]);
    return bytes;
}

static bool begin_stream(struct passes *passes, struct passage *passage, size_t lane,
                         rq_arena *arena, rq_error *error) {
    const rq_architecture *a = passes->architecture;
    const rq_tokens tokens = passage->corpus.tokens;
    rq_streamer *streamer = passes->lanes->all[lane].measured;
    rq_batch *batch = &passage->batches[lane];
    *batch = (rq_batch){
        .count = tokens.count,
        .stream = rq_arena_buffer(arena, tokens.count, rq_stream_width(a) * sizeof(float), error),
    };
    if (a->mixture.routes)
        batch->routes =
            rq_arena_alloc(arena, tokens.count * a->mixture.routes, sizeof(rq_route), error);
    if (!batch->stream || (a->mixture.routes && !batch->routes))
        return false;
    if (rq_streamer_embed(streamer, tokens.ids, tokens.count, passage->corpus.window, batch->stream,
                          error))
        return true;
    if (error->status == RQ_BAD_USAGE) /* a token past the vocabulary is the tokenizer's fault */
        error->status = RQ_BAD_INPUT;
    return rq_fail_in(error, "%s", streamer->model->checkpoint->path);
}

static bool begin_passage(struct passes *passes, struct passage *passage, rq_arena *arena,
                          rq_error *error) {
    const rq_lanes *lanes = passes->lanes;
    if (!(passage->batches = rq_arena_alloc(arena, lanes->count, sizeof(rq_batch), error)))
        return false;
    for (size_t lane = 0; lane < lanes->count; lane++)
        if (!begin_stream(passes, passage, lane, arena, error))
            return false;
    if (passage->start || !lanes->all->probed)
        return true;
    return (passage->probe = rq_probe_begin(lanes, passage->text, &passage->corpus, arena, error));
}

static size_t count_rerouted(const rq_batch *source, const rq_batch *model, size_t routes) {
    size_t rerouted = 0;
    for (size_t t = 0; t < source->count; t++) {
        const rq_route *a = source->routes + t * routes, *b = model->routes + t * routes;
        size_t shared = 0;
        for (size_t i = 0; i < routes * routes; i++)
            shared += a[i / routes].expert == b[i % routes].expert;
        rerouted += shared != routes;
    }
    return rerouted;
}

static void add_drift(const struct passes *passes, const struct passage *passage, size_t lane,
                      size_t layer) {
    const rq_architecture *a = passes->architecture;
    const rq_batch *source = &passage->batches[0], *model = &passage->batches[lane];
    rq_layer_error *sums = &findings(passes, lane, passage->text)->layers[layer];
    sums->drift += rq_relative_error(source->stream, model->stream, source->count, a->hidden,
                                     rq_stream_width(a));
    if ((sums->routed = a->kinds[layer].mixture))
        sums->rerouted += (double)count_rerouted(source, model, a->mixture.routes);
}

static bool load_layer(const struct passes *passes, const rq_lane *lane, size_t layer,
                       rq_error *error) {
    bool is_probed = false;
    for (const struct passage *passage = passes->round; passage < passes->round_end; passage++)
        is_probed |= passage->probe != NULL;
    return rq_streamer_load_layer(lane->measured, layer, RQ_BOTH_BLOCKS, error) &&
           (!is_probed || lane->probed == lane->measured ||
            rq_streamer_load_layer(lane->probed, layer, RQ_BOTH_BLOCKS, error));
}

static void unload(const rq_lane *lane) {
    rq_streamer_unload(lane->measured);
    if (lane->probed)
        rq_streamer_unload(lane->probed);
}

/* The source's layer stays for the probes, and the models' come one after another. */
static bool pass_layer(struct passes *passes, size_t lane, size_t layer, rq_error *error) {
    const rq_lane *own = &passes->lanes->all[lane];
    const rq_streamer *source = passes->lanes->all->measured;
    if (!load_layer(passes, own, layer, error))
        return false;
    for (const struct passage *passage = passes->round; passage < passes->round_end; passage++) {
        if (passage->probe && !rq_probe_layer(passage->probe, lane, error))
            return false;
        if (!rq_streamer_run(own->measured, RQ_BOTH_BLOCKS, &passage->batches[lane],
                             passage->corpus.window, error))
            return false;
        if (lane)
            add_drift(passes, passage, lane, layer);
    }
    if (lane)
        unload(own);
    return rq_progress_add(&passes->progress, bytes_of(source, source->loaded), error);
}

static bool is_scored(const rq_corpus *corpus, size_t skip, size_t t) {
    return t + 1 < corpus->tokens.count && t % corpus->window >= skip && (t + 1) % corpus->window &&
           !(corpus->is_prompt && corpus->is_prompt[t + 1]);
}

size_t rq_count_scored(const rq_corpus *corpus, size_t skip) {
    size_t count = 0;
    for (size_t t = 0; t < corpus->tokens.count; t++)
        count += is_scored(corpus, skip, t);
    return count;
}

/* Moves the scored positions to the front of each stream, so that the heads take only those.
 * Returns how many they are. */
static size_t gather_scored(const struct passes *passes, const struct passage *passage,
                            int32_t *targets) {
    const rq_corpus *corpus = &passage->corpus;
    const size_t row = rq_stream_width(passes->architecture);
    const rq_scored_text *text = &passes->texts[passage->text];
    size_t count = 0;
    for (size_t t = 0; t < corpus->tokens.count; t++) {
        if (!is_scored(&text->corpus, text->skip, passage->start + t))
            continue;
        for (size_t lane = 0; lane < passes->lanes->count; lane++) {
            float *stream = passage->batches[lane].stream;
            memmove(stream + count * row, stream + t * row, row * sizeof(float));
        }
        text->indices[text->count + count] = passage->start + t;
        targets[count++] = corpus->tokens.ids[t + 1];
    }
    return count;
}

static bool end_passage(struct passes *passes, const struct passage *passage, rq_arena *arena,
                        rq_error *error) {
    const rq_lanes *lanes = passes->lanes;
    rq_scored_text *text = &passes->texts[passage->text];
    rq_ending *endings = rq_arena_alloc(arena, lanes->count, sizeof *endings, error);
    int32_t *targets = rq_arena_alloc(arena, passage->corpus.tokens.count, sizeof *targets, error);
    if (!endings || !targets)
        return false;
    const rq_batch *source = &passage->batches[0];
    bool as_measured = true;
    if (lanes->all->in_f32 &&
        !rq_head_bears_bf16(lanes->all, source->stream, source->count, &as_measured, error))
        return false;
    for (size_t lane = 0; lane < lanes->count; lane++) {
        const rq_lane *own = &lanes->all[lane];
        float *stream = passage->batches[lane].stream;
        if (lane && passage->probe && !rq_probe_prediction(passage->probe, lane, stream, error))
            return false;
        endings[lane] = (rq_ending){as_measured ? own->measured : own->in_f32, stream,
                                    .predictions = text->predictions[lane] + text->count};
    }
    const size_t count = gather_scored(passes, passage, targets);
    text->count += count;
    return !count || rq_compare_heads(endings, lanes->count, targets, count, NULL, error);
}

static bool pass_round(struct passes *passes, rq_arena *arena, rq_error *error) {
    const rq_lanes *lanes = passes->lanes;
    const rq_streamer *source = lanes->all->measured;
    for (struct passage *passage = passes->round; passage < passes->round_end; passage++)
        if (!begin_passage(passes, passage, arena, error))
            return false;
    for (size_t layer = 0; layer < passes->architecture->layers; layer++)
        for (size_t lane = 0; lane < lanes->count; lane++)
            if (!pass_layer(passes, lane, layer, error))
                return false;
    for (const struct passage *passage = passes->round; passage < passes->round_end; passage++)
        if (!end_passage(passes, passage, arena, error))
            return false;
    return rq_progress_add(&passes->progress, lanes->count * bytes_of(source, source->prediction),
                           error);
}

static struct passage *end_of_round(const struct passes *passes, struct passage *first) {
    struct passage *end = first + 1;
    for (size_t tokens = first->corpus.tokens.count; end < passes->passages_end; end++)
        if ((tokens += end->corpus.tokens.count) > ROUND_TOKENS)
            break;
    return end;
}

static bool cut_passages(struct passes *passes, size_t text_count, rq_arena *arena,
                         rq_error *error) {
    size_t count = 0;
    for (size_t i = 0; i < text_count; i++) {
        const rq_corpus *whole = &passes->texts[i].corpus;
        const size_t step = rq_round_up(ROUND_TOKENS, whole->window);
        for (size_t start = 0; start < whole->tokens.count; start += step) {
            const rq_tokens tokens = {whole->tokens.ids + start,
                                      rq_min(step, whole->tokens.count - start)};
            if (!(passes->passages =
                      rq_arena_grow(arena, passes->passages, count, sizeof(struct passage), error)))
                return false;
            passes->passages[count++] =
                (struct passage){i, start, .corpus = {tokens, .window = whole->window}};
        }
    }
    passes->passages_end = passes->passages + count;
    return true;
}

static bool allocate_scores(rq_scored_text *text, size_t lanes, rq_arena *arena, rq_error *error) {
    const size_t tokens = text->corpus.tokens.count;
    text->indices = rq_arena_alloc(arena, tokens, sizeof(size_t), error);
    text->predictions = rq_arena_alloc(arena, lanes, sizeof(rq_prediction *), error);
    bool ok = text->indices && text->predictions;
    for (size_t lane = 0; ok && lane < lanes; lane++)
        ok =
            (text->predictions[lane] = rq_arena_alloc(arena, tokens, sizeof(rq_prediction), error));
    return ok;
}

static uint64_t bytes_to_pass(const struct passes *passes) {
    const rq_streamer *source = passes->lanes->all->measured;
    const rq_slot_range after_embedding = {source->embedding.end, source->prediction.end};
    size_t rounds = 0;
    for (struct passage *at = passes->passages; at < passes->passages_end; rounds++)
        at = end_of_round(passes, at);
    return bytes_of(source, after_embedding) * rounds * passes->lanes->count;
}

static void average_drift(rq_model_error *found) {
    for (rq_layer_error *layer = found->layers; layer < found->layers + found->layer_count;
         layer++) {
        layer->drift = sqrt(layer->drift / (double)found->text_tokens);
        layer->rerouted /= (double)found->text_tokens;
    }
}

bool rq_run_passes(const rq_lanes *lanes, rq_scored_text *texts, size_t text_count, rq_arena *arena,
                   rq_error *error) {
    struct passes passes = {lanes, rq_streamer_architecture(lanes->all->measured), .texts = texts};
    bool ok = cut_passages(&passes, text_count, arena, error);
    for (size_t i = 0; ok && i < text_count; i++)
        ok = allocate_scores(&texts[i], lanes->count, arena, error);
    if (!ok)
        return false;

    passes.progress = rq_progress_begin(lanes->observer, "running", bytes_to_pass(&passes));
    for (passes.round = passes.passages; ok && passes.round < passes.passages_end;
         passes.round = passes.round_end) {
        rq_arena streams = {0};
        passes.round_end = end_of_round(&passes, passes.round);
        ok = pass_round(&passes, &streams, error);
        for (const struct passage *passage = passes.round; passage < passes.round_end; passage++)
            rq_probe_end(passage->probe);
        rq_arena_free(&streams);
    }
    for (size_t lane = 1; lane < lanes->count; lane++)
        for (size_t i = 0; i < text_count; i++)
            average_drift(findings(&passes, lane, i));
    return ok;
}
