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
 * the errors of a whole block, and its KL is shared out by what each did to the stream. Trials
 * run TOGETHER at a time, which makes their streams as large as calibration's own. */
enum { WINDOWS = 4, WINDOW = 128, TOGETHER = 64 };

struct member {
    rq_sensitivity *probe;
    rq_slot *slot;
    size_t trial;
    double effect;
};

struct study {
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

static float *stream_of(const struct study *study, size_t trial) {
    return study->streams + (trial + 1) * study->stream_size;
}

static bool advance(struct study *study, float *stream, rq_error *error) {
    return rq_corpus_run_layer(&study->sample, study->model, &(rq_batch){.stream = stream},
                               RQ_BOTH_BLOCKS, error);
}

/* Adds to its trial's stream what the member alone changes in its layer's output. */
static bool add_error(struct study *study, struct member *member, size_t layer, rq_error *error) {
    rq_slot *slot = member->slot;
    rq_arena arena = {0};
    rq_draft draft;
    bool ok = rq_draft_begin(&draft, slot->tensor, RQ_PROBE_ENCODING, RQ_SEARCH, &arena, error);
    slot->tensor = draft.result;
    memcpy(study->alone, study->before, study->stream_size * sizeof(float));
    ok = ok && rq_model_load_layer(study->model, layer, error) &&
         advance(study, study->alone, error);
    slot->tensor = draft.source;
    rq_arena_free(&arena);

    float *stream = stream_of(study, member->trial);
    for (size_t i = 0; i < study->stream_size; i++)
        stream[i] += study->alone[i] - study->streams[i];
    member->effect = rq_relative_error(study->streams, study->alone, study->sample.tokens.count,
                                       study->model->architecture.hidden);
    return ok && rq_progress_add(&study->progress, rq_tensor_bytes(slot->tensor), error);
}

/* The first `started` members have trials of their own, which begin before the first layer. */
static bool run_layers(struct study *study, size_t started, rq_error *error) {
    const rq_weights *weights = &study->model->weights;
    const size_t bytes = study->stream_size * sizeof(float);
    struct member *member = study->members + started;
    for (size_t layer = 0; layer < study->model->architecture.layers; layer++) {
        memcpy(study->before, study->streams, bytes);
        if (!rq_model_load_layer(study->model, layer, error))
            return false;
        for (size_t i = 0; i <= started; i++)
            if (!advance(study, study->streams + i * study->stream_size, error))
                return false;
        const rq_slot *end =
            weights->slots + weights->layers[layer].first_slot + weights->layers[layer].slot_count;
        for (; member < study->members + study->member_count && member->slot < end; member++) {
            if (member->trial == started)
                memcpy(stream_of(study, started++), study->streams, bytes);
            if (!add_error(study, member, layer, error))
                return false;
        }
    }
    return true;
}

static void share_out(struct study *study, const rq_ending *trials) {
    const size_t positions = study->sample.tokens.count;
    double kl[TOGETHER] = {0}, effects[TOGETHER] = {0};
    for (size_t i = 0; i < study->trial_count * positions; i++)
        kl[i / positions] += trials[i / positions].predictions[i % positions].kl;
    for (size_t i = 0; i < study->member_count; i++)
        effects[study->members[i].trial] += study->members[i].effect;
    for (const struct member *m = study->members; m < study->members + study->member_count; m++)
        m->probe->kl = kl[m->trial] / (double)positions * m->effect / effects[m->trial];
}

static bool run_together(struct study *study, rq_arena *arena, rq_error *error) {
    const rq_model *model = study->model;
    const rq_weights *weights = &model->weights;
    const rq_tensor *embedding = weights->embedding_tensor;
    const size_t positions = study->sample.tokens.count;
    rq_ending endings[TOGETHER + 1];
    for (size_t i = 0; i <= study->trial_count; i++)
        endings[i] =
            (rq_ending){model, &rq_reference_backend, study->streams + i * study->stream_size,
                        study->predictions + i * positions, NULL};
    if (!rq_corpus_embed(&study->sample, model, embedding, study->streams, error))
        return false;

    size_t ends = 0; /* the embedding and the head, whose slots come before the layers' */
    const rq_slot *layers = weights->slots + weights->layers[0].first_slot;
    for (; ends < study->member_count && study->members[ends].slot < layers; ends++) {
        const rq_tensor *tensor = study->members[ends].slot->tensor;
        rq_draft draft;
        if (!rq_draft_begin(&draft, tensor, RQ_PROBE_ENCODING, RQ_SEARCH, arena, error) ||
            !rq_corpus_embed(&study->sample, model, tensor == embedding ? draft.result : embedding,
                             stream_of(study, ends), error))
            return false;
        endings[ends + 1].head = tensor == weights->head_tensor ? draft.result : NULL;
        study->members[ends].effect = 1;
        if (!rq_progress_add(&study->progress, rq_tensor_bytes(tensor), error))
            return false;
    }
    if (!run_layers(study, ends, error) ||
        !rq_compare_heads(endings, study->trial_count + 1, NULL, positions, NULL, error))
        return false;
    share_out(study, endings + 1);
    return true;
}

static bool flush(struct study *study, rq_error *error) {
    rq_arena arena = {0};
    const bool ok = !study->trial_count || run_together(study, &arena, error);
    rq_arena_free(&arena);
    study->member_count = study->trial_count = 0;
    return ok;
}

static bool in_one_block(const char *a, const char *b) {
    const long layer = rq_layer_of(a, false);
    return layer >= 0 && layer == rq_layer_of(b, false) &&
           !strstr(a, ".mlp.") == !strstr(b, ".mlp.");
}

static bool enlist(struct study *study, rq_sensitivity *probe, rq_slot *slot, rq_error *error) {
    const size_t count = study->member_count;
    if (!count || !in_one_block(study->members[count - 1].slot->tensor->name, slot->tensor->name)) {
        if (study->trial_count == TOGETHER && !flush(study, error))
            return false;
        study->trial_count++;
    }
    study->members[study->member_count++] = (struct member){probe, slot, study->trial_count - 1, 0};
    return true;
}

/* The starts of windows from all over the text. */
static bool take_sample(struct study *study, const rq_corpus *corpus, rq_arena *arena,
                        rq_error *error) {
    const size_t window = rq_min(WINDOW, rq_min(corpus->window, corpus->tokens.count));
    const size_t available = (corpus->tokens.count - window) / corpus->window + 1;
    const size_t windows = rq_min(available, WINDOWS), positions = windows * window;
    int32_t *ids = rq_arena_alloc(arena, positions, sizeof *ids, error);
    for (size_t i = 0; ids && i < windows; i++)
        memcpy(ids + i * window, corpus->tokens.ids + i * available / windows * corpus->window,
               window * sizeof *ids);
    study->sample = (rq_corpus){{ids, positions}, .window = window};
    study->stream_size = positions * study->model->architecture.hidden;
    const size_t bytes = study->stream_size * sizeof(float);
    study->streams = rq_arena_buffer(arena, TOGETHER + 1, bytes, error);
    study->before = rq_arena_buffer(arena, 1, bytes, error);
    study->alone = rq_arena_buffer(arena, 1, bytes, error);
    study->predictions =
        rq_arena_alloc(arena, TOGETHER + 1, positions * sizeof(rq_prediction), error);
    return ids && study->streams && study->before && study->alone && study->predictions;
}

static int by_tensor(const void *tensor, const void *probe) {
    const rq_tensor *a = tensor, *b = ((const rq_sensitivity *)probe)->tensor;
    return (a > b) - (a < b);
}

bool rq_measure_sensitivities(rq_sensitivity *probes, size_t count, const rq_checkpoint *source,
                              const rq_corpus *corpus, const rq_observer *observer,
                              rq_error *error) {
    uint64_t total = 0;
    for (size_t i = 0; i < count; i++)
        total += rq_tensor_bytes(probes[i].tensor);
    struct study study = {rq_model_open(source, corpus->window, error),
                          .progress = rq_progress_begin(observer, "measuring", total)};
    rq_arena arena = {0};
    bool ok = study.model && rq_model_stream(study.model, rq_float_backend(source), NULL, error) &&
              take_sample(&study, corpus, &arena, error) &&
              (study.members = rq_arena_alloc(&arena, study.model->weights.slot_count,
                                              sizeof *study.members, error));
    for (size_t i = 0; ok && i < study.model->weights.slot_count; i++) {
        rq_slot *slot = &study.model->weights.slots[i];
        rq_sensitivity *probe = bsearch(slot->tensor, probes, count, sizeof *probes, by_tensor);
        ok = !probe || enlist(&study, probe, slot, error);
    }
    ok = ok && flush(&study, error);
    rq_model_close(study.model);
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
