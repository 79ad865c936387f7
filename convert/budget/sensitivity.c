#include "convert/budget/sensitivity.h"

#include <fnmatch.h>
#include <math.h>
#include <string.h>

#include "convert/calibration/draft.h"
#include "formats/config.h"
#include "formats/names.h"
#include "verify/heads.h"

/* Each probe follows a few short windows to the end of the model. So many go together that their
 * streams take as much memory as calibration's own. */
enum { WINDOWS = 4, WINDOW = 128, TOGETHER = 64 };

struct bench {
    rq_model *model;
    rq_corpus sample;
    size_t stream_size;
    float *streams; /* the source's, then each probe's */
    rq_prediction *predictions;
    rq_probe *probes[TOGETHER];
    rq_slot *slots[TOGETHER];
    size_t count;
    rq_progress progress;
};

static float *stream_of(const struct bench *bench, size_t probe) {
    return bench->streams + (probe + 1) * bench->stream_size;
}

static bool advance(struct bench *bench, float *stream, rq_error *error) {
    return rq_corpus_run_layer(&bench->sample, bench->model, &(rq_batch){.stream = stream},
                               RQ_BOTH_BLOCKS, error);
}

static bool start_probe(struct bench *bench, size_t probe, size_t layer, rq_error *error) {
    rq_slot *slot = bench->slots[probe];
    rq_arena arena = {0};
    rq_draft draft;
    bool ok = rq_draft_begin(&draft, slot->tensor, RQ_PROBE_ENCODING, RQ_SEARCH, &arena, error);
    slot->tensor = draft.result;
    memcpy(stream_of(bench, probe), bench->streams, bench->stream_size * sizeof(float));
    ok = ok && rq_model_load_layer(bench->model, layer, error) &&
         advance(bench, stream_of(bench, probe), error);
    slot->tensor = draft.source;
    rq_arena_free(&arena);
    return ok;
}

/* The first `started` probes begin before the first layer. */
static bool run_layers(struct bench *bench, size_t started, rq_error *error) {
    const rq_weights *weights = &bench->model->weights;
    for (size_t layer = 0; layer < bench->model->architecture.layers; layer++) {
        const rq_slot *end =
            weights->slots + weights->layers[layer].first_slot + weights->layers[layer].slot_count;
        const size_t earlier = started;
        for (; started < bench->count && bench->slots[started] < end; started++)
            if (!start_probe(bench, started, layer, error))
                return false;
        if (!rq_model_load_layer(bench->model, layer, error) ||
            !advance(bench, bench->streams, error))
            return false;
        for (size_t i = 0; i < earlier; i++)
            if (!advance(bench, stream_of(bench, i), error))
                return false;
    }
    return true;
}

static bool run_together(struct bench *bench, rq_arena *arena, rq_error *error) {
    const rq_model *model = bench->model;
    const rq_weights *weights = &model->weights;
    const size_t positions = bench->sample.tokens.count;
    rq_ending endings[TOGETHER + 1];
    for (size_t i = 0; i <= bench->count; i++)
        endings[i] =
            (rq_ending){model, &rq_reference_backend, bench->streams + i * bench->stream_size,
                        bench->predictions + i * positions, NULL};
    if (!rq_corpus_embed(&bench->sample, model, weights->embedding_tensor, bench->streams, error))
        return false;

    size_t ends = 0; /* the embedding and the head, whose slots come before the layers' */
    for (;
         ends < bench->count && bench->slots[ends] < weights->slots + weights->layers[0].first_slot;
         ends++) {
        const rq_tensor *tensor = bench->slots[ends]->tensor,
                        *embedding = weights->embedding_tensor;
        rq_draft draft;
        if (!rq_draft_begin(&draft, tensor, RQ_PROBE_ENCODING, RQ_SEARCH, arena, error) ||
            !rq_corpus_embed(&bench->sample, model, tensor == embedding ? draft.result : embedding,
                             stream_of(bench, ends), error))
            return false;
        endings[ends + 1].head = tensor == weights->head_tensor ? draft.result : NULL;
    }
    if (!run_layers(bench, ends, error) ||
        !rq_compare_heads(endings, bench->count + 1, NULL, positions, NULL, error))
        return false;

    for (size_t i = 0; i < bench->count; i++) {
        double sum = 0;
        for (size_t t = 0; t < positions; t++)
            sum += endings[i + 1].predictions[t].kl;
        bench->probes[i]->kl = sum / (double)positions;
        rq_progress_add(&bench->progress, rq_tensor_bytes(bench->probes[i]->tensor));
    }
    return true;
}

static bool flush(struct bench *bench, rq_error *error) {
    rq_arena arena = {0};
    const bool ok = !bench->count || run_together(bench, &arena, error);
    rq_arena_free(&arena);
    bench->count = 0;
    return ok;
}

/* The starts of windows from all over the text. */
static bool take_sample(struct bench *bench, const rq_corpus *corpus, rq_arena *arena,
                        rq_error *error) {
    const size_t window = rq_min(WINDOW, rq_min(corpus->window, corpus->tokens.count));
    const size_t available = (corpus->tokens.count - window) / corpus->window + 1;
    const size_t windows = rq_min(available, WINDOWS), positions = windows * window;
    int32_t *ids = rq_arena_alloc(arena, positions, sizeof *ids, error);
    for (size_t i = 0; ids && i < windows; i++)
        memcpy(ids + i * window, corpus->tokens.ids + i * available / windows * corpus->window,
               window * sizeof *ids);
    bench->sample = (rq_corpus){{ids, positions}, .window = window};
    bench->stream_size = positions * bench->model->architecture.hidden;
    bench->streams =
        rq_arena_buffer(arena, TOGETHER + 1, bench->stream_size * sizeof(float), error);
    bench->predictions =
        rq_arena_alloc(arena, TOGETHER + 1, positions * sizeof(rq_prediction), error);
    return ids && bench->streams && bench->predictions;
}

static int by_tensor(const void *tensor, const void *probe) {
    const rq_tensor *a = tensor, *b = ((const rq_probe *)probe)->tensor;
    return (a > b) - (a < b);
}

bool rq_run_probes(rq_probe *probes, size_t count, const rq_checkpoint *source,
                   const rq_corpus *corpus, const rq_observer *observer, rq_error *error) {
    uint64_t total = 0;
    for (size_t i = 0; i < count; i++)
        total += rq_tensor_bytes(probes[i].tensor);
    struct bench bench = {rq_model_open(source, corpus->window, error),
                          .progress = rq_progress_begin(observer, "measuring", total)};
    rq_arena arena = {0};
    bool ok = bench.model && rq_model_stream(bench.model, rq_float_backend(source), NULL, error) &&
              take_sample(&bench, corpus, &arena, error);
    for (size_t i = 0; ok && i < bench.model->weights.slot_count; i++) {
        rq_slot *slot = bench.slots[bench.count] = &bench.model->weights.slots[i];
        bench.probes[bench.count] = bsearch(slot->tensor, probes, count, sizeof *probes, by_tensor);
        if (bench.probes[bench.count] && ++bench.count == TOGETHER)
            ok = flush(&bench, error);
    }
    ok = ok && flush(&bench, error);
    rq_model_close(bench.model);
    rq_arena_free(&arena);
    return ok;
}

double rq_prior_sensitivity(const rq_tensor *tensor, const rq_checkpoint *source, size_t layers) {
    /* Rounded from probes of SmolLM2-135M-Instruct. */
    static const struct {
        const char *glob;
        double weight;
    } priors[] = {
        {"*.experts.[0-9]*", 0.125}, /* one of many, which only some tokens take */
        {"*.q_proj.*", 0.3},         {"*.k_proj.*", 0.3},  {"*.v_proj.*", 1},    {"*.o_proj.*", 1},
        {"*.gate_proj.*", 1},        {"*.up_proj.*", 1.5}, {"*.down_proj.*", 2}, {"*", 1},
    };
    if (rq_role_of(tensor) == RQ_EMBEDDING) {
        const bool predicts = tensor == rq_checkpoint_find_tied(source, RQ_HEAD_NAME);
        return (predicts ? 2 : 0.2) * (double)rq_max(layers, 1);
    }
    size_t i = 0;
    while (fnmatch(priors[i].glob, tensor->name, 0) != 0)
        i++;
    const long layer = rq_layer_of(tensor->name, false);
    const bool at_an_end = layer >= 0 && (layer == 0 || (size_t)layer + 1 == layers);
    return priors[i].weight * (at_an_end ? 2 : 1);
}
