#include "convert/budget/sensitivity.h"

#include <fnmatch.h>
#include <math.h>
#include <string.h>

#include "convert/calibration/draft.h"
#include "formats/config.h"
#include "formats/names.h"
#include "quant/stats.h"
#include "verify/heads.h"

/* Following each tensor's error to the end of the model would take too long. So a trial carries
 * the errors of a whole block, and its KL is shared out by what each did to the stream. So many
 * trials go together that their streams take as much memory as calibration's own. */
enum { WINDOWS = 4, WINDOW = 128, TOGETHER = 64 };

struct member {
    rq_probe *probe;
    rq_slot *slot;
    size_t trial;
    double effect;
};

struct bench {
    rq_model *model;
    rq_corpus sample;
    size_t stream_size;
    float *streams; /* the source's, then each trial's */
    float *before, *alone;
    rq_prediction *predictions;
    struct member *members; /* in the order of the slots */
    size_t member_count, trial_count;
    rq_progress progress;
};

static float *stream_of(const struct bench *bench, size_t trial) {
    return bench->streams + (trial + 1) * bench->stream_size;
}

static bool advance(struct bench *bench, float *stream, rq_error *error) {
    return rq_corpus_run_layer(&bench->sample, bench->model, &(rq_batch){.stream = stream},
                               RQ_BOTH_BLOCKS, error);
}

/* Adds to its trial's stream what the member alone changes in its layer's output. */
static bool add_error(struct bench *bench, struct member *member, size_t layer, rq_error *error) {
    rq_slot *slot = member->slot;
    rq_arena arena = {0};
    rq_draft draft;
    bool ok = rq_draft_begin(&draft, slot->tensor, RQ_PROBE_ENCODING, RQ_SEARCH, &arena, error);
    slot->tensor = draft.result;
    memcpy(bench->alone, bench->before, bench->stream_size * sizeof(float));
    ok = ok && rq_model_load_layer(bench->model, layer, error) &&
         advance(bench, bench->alone, error);
    slot->tensor = draft.source;
    rq_arena_free(&arena);

    float *stream = stream_of(bench, member->trial);
    for (size_t i = 0; i < bench->stream_size; i++)
        stream[i] += bench->alone[i] - bench->streams[i];
    member->effect = rq_relative_error(bench->streams, bench->alone, bench->sample.tokens.count,
                                       bench->model->architecture.hidden);
    return ok && rq_progress_add(&bench->progress, rq_tensor_bytes(slot->tensor), error);
}

/* The first `started` members have trials of their own, which begin before the first layer. */
static bool run_layers(struct bench *bench, size_t started, rq_error *error) {
    const rq_weights *weights = &bench->model->weights;
    const size_t bytes = bench->stream_size * sizeof(float);
    struct member *member = bench->members + started;
    for (size_t layer = 0; layer < bench->model->architecture.layers; layer++) {
        memcpy(bench->before, bench->streams, bytes);
        if (!rq_model_load_layer(bench->model, layer, error))
            return false;
        for (size_t i = 0; i <= started; i++)
            if (!advance(bench, bench->streams + i * bench->stream_size, error))
                return false;
        const rq_slot *end =
            weights->slots + weights->layers[layer].first_slot + weights->layers[layer].slot_count;
        for (; member < bench->members + bench->member_count && member->slot < end; member++) {
            if (member->trial == started)
                memcpy(stream_of(bench, started++), bench->streams, bytes);
            if (!add_error(bench, member, layer, error))
                return false;
        }
    }
    return true;
}

static void share_out(struct bench *bench, const rq_ending *trials) {
    const size_t positions = bench->sample.tokens.count;
    double kl[TOGETHER] = {0}, effects[TOGETHER] = {0};
    for (size_t i = 0; i < bench->trial_count * positions; i++)
        kl[i / positions] += trials[i / positions].predictions[i % positions].kl;
    for (size_t i = 0; i < bench->member_count; i++)
        effects[bench->members[i].trial] += bench->members[i].effect;
    for (const struct member *m = bench->members; m < bench->members + bench->member_count; m++)
        m->probe->kl = kl[m->trial] / (double)positions * m->effect / effects[m->trial];
}

static bool run_together(struct bench *bench, rq_arena *arena, rq_error *error) {
    const rq_model *model = bench->model;
    const rq_weights *weights = &model->weights;
    const rq_tensor *embedding = weights->embedding_tensor;
    const size_t positions = bench->sample.tokens.count;
    rq_ending endings[TOGETHER + 1];
    for (size_t i = 0; i <= bench->trial_count; i++)
        endings[i] =
            (rq_ending){model, &rq_reference_backend, bench->streams + i * bench->stream_size,
                        bench->predictions + i * positions, NULL};
    if (!rq_corpus_embed(&bench->sample, model, embedding, bench->streams, error))
        return false;

    size_t ends = 0; /* the embedding and the head, whose slots come before the layers' */
    const rq_slot *layers = weights->slots + weights->layers[0].first_slot;
    for (; ends < bench->member_count && bench->members[ends].slot < layers; ends++) {
        const rq_tensor *tensor = bench->members[ends].slot->tensor;
        rq_draft draft;
        if (!rq_draft_begin(&draft, tensor, RQ_PROBE_ENCODING, RQ_SEARCH, arena, error) ||
            !rq_corpus_embed(&bench->sample, model, tensor == embedding ? draft.result : embedding,
                             stream_of(bench, ends), error))
            return false;
        endings[ends + 1].head = tensor == weights->head_tensor ? draft.result : NULL;
        bench->members[ends].effect = 1;
        if (!rq_progress_add(&bench->progress, rq_tensor_bytes(tensor), error))
            return false;
    }
    if (!run_layers(bench, ends, error) ||
        !rq_compare_heads(endings, bench->trial_count + 1, NULL, positions, NULL, error))
        return false;
    share_out(bench, endings + 1);
    return true;
}

static bool flush(struct bench *bench, rq_error *error) {
    rq_arena arena = {0};
    const bool ok = !bench->trial_count || run_together(bench, &arena, error);
    rq_arena_free(&arena);
    bench->member_count = bench->trial_count = 0;
    return ok;
}

static bool in_one_block(const char *a, const char *b) {
    const long layer = rq_layer_of(a, false);
    return layer >= 0 && layer == rq_layer_of(b, false) &&
           !strstr(a, ".mlp.") == !strstr(b, ".mlp.");
}

static bool enlist(struct bench *bench, rq_probe *probe, rq_slot *slot, rq_error *error) {
    const size_t count = bench->member_count;
    if (!count || !in_one_block(bench->members[count - 1].slot->tensor->name, slot->tensor->name)) {
        if (bench->trial_count == TOGETHER && !flush(bench, error))
            return false;
        bench->trial_count++;
    }
    bench->members[bench->member_count++] = (struct member){probe, slot, bench->trial_count - 1, 0};
    return true;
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
    const size_t bytes = bench->stream_size * sizeof(float);
    bench->streams = rq_arena_buffer(arena, TOGETHER + 1, bytes, error);
    bench->before = rq_arena_buffer(arena, 1, bytes, error);
    bench->alone = rq_arena_buffer(arena, 1, bytes, error);
    bench->predictions =
        rq_arena_alloc(arena, TOGETHER + 1, positions * sizeof(rq_prediction), error);
    return ids && bench->streams && bench->before && bench->alone && bench->predictions;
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
              take_sample(&bench, corpus, &arena, error) &&
              (bench.members = rq_arena_alloc(&arena, bench.model->weights.slot_count,
                                              sizeof *bench.members, error));
    for (size_t i = 0; ok && i < bench.model->weights.slot_count; i++) {
        rq_slot *slot = &bench.model->weights.slots[i];
        rq_probe *probe = bsearch(slot->tensor, probes, count, sizeof *probes, by_tensor);
        ok = !probe || enlist(&bench, probe, slot, error);
    }
    ok = ok && flush(&bench, error);
    rq_model_close(bench.model);
    rq_arena_free(&arena);
    return ok;
}

double rq_prior_sensitivity(const rq_tensor *tensor, const rq_checkpoint *source, size_t layers) {
    /* The medians over the layers of SmolLM2-135M-Instruct, relative to its down projections. Its
     * tied embedding weighs as three of those a layer, and its outer layers several times more. */
    static const struct {
        const char *glob;
        double weight;
    } priors[] = {
        {"*.experts.[0-9]*", 0.125}, /* a guess: one of many, which only some tokens take */
        {"*.q_proj.*", 0.4},         {"*.k_proj.*", 0.3},    {"*.v_proj.*", 1.7},
        {"*.o_proj.*", 0.3},         {"*.gate_proj.*", 0.7}, {"*", 1},
    };
    if (rq_role_of(tensor) == RQ_EMBEDDING) {
        const bool predicts = tensor == rq_checkpoint_find_tied(source, RQ_HEAD_NAME);
        return (predicts ? 3 : 0.2) * (double)rq_max(layers, 1);
    }
    size_t i = 0;
    while (fnmatch(priors[i].glob, tensor->name, 0) != 0)
        i++;
    const long layer = rq_layer_of(tensor->name, false);
    const bool at_an_end = layer >= 0 && (layer == 0 || (size_t)layer + 1 == layers);
    return priors[i].weight * (at_an_end ? 3 : 1);
}
