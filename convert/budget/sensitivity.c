#include "convert/budget/sensitivity.h"

#include <fnmatch.h>
#include <math.h>
#include <string.h>

#include "convert/calibration/draft.h"
#include "convert/effort.h"
#include "formats/names.h"
#include "model/config.h"
#include "quant/stats.h"
#include "verify/heads.h"

/* Following each tensor's error to the end of the model would take too long. So a trial carries
 * the errors of a whole block, and its KL is shared out by what each did to the stream. A model is
 * cut into at most STAGES runs of layers, whose like blocks share a trial. That keeps the time in
 * proportion to the layers, and the trials' streams as large as calibration's own. */
enum { WINDOWS = 4, WINDOW = 128, STAGES = 32, MAX_TRIALS = 2 * STAGES + 2 };

struct member {
    rq_sensitivity *probe;
    rq_slot *slot;
    size_t layer, trial;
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
    size_t ends; /* the first members: the embedding and the head, each with its own trial */
    rq_effort effort;
    uint64_t head_bytes_done;
};

static float *stream_of(const struct study *study, size_t trial) {
    return study->streams + (trial + 1) * study->stream_size;
}

static double pass_work(const struct study *study, size_t layer) {
    return (double)study->sample.tokens.count *
           rq_token_work(&study->model->architecture, layer, RQ_BOTH_BLOCKS, study->sample.window);
}

static double loading_work(const struct study *study, size_t layer) {
    const rq_weights *weights = &study->model->weights;
    double work = 0;
    for (size_t i = 0; i < weights->layers[layer].slot_count; i++)
        work += rq_loading_work(weights->slots[weights->layers[layer].first_slot + i].tensor);
    return work;
}

static double heads_work(const struct study *study) {
    return (double)((study->trial_count + 1) * study->sample.tokens.count) *
           (double)rq_shape_count(&study->model->weights.head_tensor->shape);
}

/* A trial starts in the layer of its first member, and passes through those after it. */
static double total_work(const struct study *study) {
    double work = heads_work(study);
    size_t next = 0, started = study->ends;
    for (; next < study->ends; next++)
        work += rq_encoding_work(study->members[next].slot->tensor);
    for (size_t layer = 0; layer < study->model->architecture.layers; layer++) {
        const double pass = pass_work(study, layer), loading = loading_work(study, layer);
        work += loading + (double)(started + 1) * pass;
        for (; next < study->member_count && study->members[next].layer == layer; next++) {
            started += study->members[next].trial == started;
            work += rq_encoding_work(study->members[next].slot->tensor) + loading + pass;
        }
    }
    return work;
}

static bool load(struct study *study, size_t layer, rq_error *error) {
    return rq_model_load_layer(study->model, layer, error) &&
           rq_effort_add(&study->effort, loading_work(study, layer), error);
}

static bool advance(struct study *study, float *stream, rq_error *error) {
    return rq_corpus_run_layer(&study->sample, study->model, &(rq_batch){.stream = stream},
                               RQ_BOTH_BLOCKS, error) &&
           rq_effort_add(&study->effort, pass_work(study, study->model->layer), error);
}

static bool draft_probe(struct study *study, rq_draft *draft, const rq_tensor *tensor,
                        rq_arena *arena, rq_error *error) {
    return rq_draft_begin(draft, tensor, RQ_PROBE_ENCODING, RQ_SEARCH, arena, error) &&
           rq_effort_add(&study->effort, rq_encoding_work(tensor), error);
}

/* Adds to its trial's stream what the member alone changes in its layer's output. */
static bool add_error(struct study *study, struct member *member, rq_error *error) {
    rq_slot *slot = member->slot;
    rq_arena arena = {0};
    rq_draft draft;
    bool ok = draft_probe(study, &draft, slot->tensor, &arena, error);
    slot->tensor = draft.result;
    memcpy(study->alone, study->before, study->stream_size * sizeof(float));
    ok = ok && load(study, member->layer, error) && advance(study, study->alone, error);
    slot->tensor = draft.source;
    rq_arena_free(&arena);

    float *stream = stream_of(study, member->trial);
    for (size_t i = 0; i < study->stream_size; i++)
        stream[i] += study->alone[i] - study->streams[i];
    member->effect = rq_relative_error(study->streams, study->alone, study->sample.tokens.count,
                                       study->model->architecture.hidden);
    return ok;
}

static bool run_layers(struct study *study, rq_error *error) {
    const size_t bytes = study->stream_size * sizeof(float);
    size_t started = study->ends; /* trials */
    struct member *member = study->members + study->ends;
    for (size_t layer = 0; layer < study->model->architecture.layers; layer++) {
        memcpy(study->before, study->streams, bytes);
        if (!load(study, layer, error))
            return false;
        for (size_t i = 0; i <= started; i++)
            if (!advance(study, study->streams + i * study->stream_size, error))
                return false;
        for (; member < study->members + study->member_count && member->layer == layer; member++) {
            if (member->trial == started)
                memcpy(stream_of(study, started++), study->streams, bytes);
            if (!add_error(study, member, error))
                return false;
        }
    }
    return true;
}

static void share_out(struct study *study, const rq_ending *trials) {
    const size_t positions = study->sample.tokens.count;
    double kl[MAX_TRIALS] = {0}, effects[MAX_TRIALS] = {0};
    for (size_t i = 0; i < study->trial_count * positions; i++)
        kl[i / positions] += trials[i / positions].predictions[i % positions].kl;
    for (size_t i = 0; i < study->member_count; i++)
        effects[study->members[i].trial] += study->members[i].effect;
    for (const struct member *m = study->members; m < study->members + study->member_count; m++)
        m->probe->kl = kl[m->trial] / (double)positions * m->effect / effects[m->trial];
}

/* The heads count their own bytes, which here stand for their share of the work. */
static void count_heads(void *context, const char *stage, uint64_t done, uint64_t total) {
    (void)stage;
    struct study *study = context;
    const double share = (double)(done - study->head_bytes_done) / (double)total;
    study->head_bytes_done = done;
    rq_effort_add(&study->effort, share * heads_work(study), &(rq_error){0});
}

static bool is_cancelled(void *context) {
    return !rq_effort_add(&((struct study *)context)->effort, 0, &(rq_error){0});
}

static bool run_trials(struct study *study, rq_arena *arena, rq_error *error) {
    const rq_model *model = study->model;
    const rq_weights *weights = &model->weights;
    const rq_tensor *embedding = weights->embedding_tensor;
    const size_t positions = study->sample.tokens.count;
    rq_ending endings[MAX_TRIALS + 1];
    for (size_t i = 0; i <= study->trial_count; i++)
        endings[i] =
            (rq_ending){model, &rq_reference_backend, study->streams + i * study->stream_size,
                        study->predictions + i * positions, NULL};
    if (!rq_corpus_embed(&study->sample, model, embedding, study->streams, error))
        return false;

    for (size_t i = 0; i < study->ends; i++) {
        const rq_tensor *tensor = study->members[i].slot->tensor;
        rq_draft draft;
        if (!draft_probe(study, &draft, tensor, arena, error) ||
            !rq_corpus_embed(&study->sample, model, tensor == embedding ? draft.result : embedding,
                             stream_of(study, i), error))
            return false;
        endings[i + 1].head = tensor == weights->head_tensor ? draft.result : NULL;
        study->members[i].effect = 1;
    }
    const rq_observer heads = {
        .progress = count_heads, .cancelled = is_cancelled, .context = study};
    if (!run_layers(study, error) ||
        !rq_compare_heads(endings, study->trial_count + 1, NULL, positions, &heads, error))
        return false;
    share_out(study, endings + 1);
    return true;
}

static int by_tensor(const void *tensor, const void *probe) {
    const rq_tensor *a = tensor, *b = ((const rq_sensitivity *)probe)->tensor;
    return (a > b) - (a < b);
}

/* The outer layers are the least like their neighbours, so each is a stage of its own. */
static size_t stage_of(size_t layer, size_t layers) {
    enum { OUTER = 3 };
    if (layer < OUTER)
        return layer;
    if (layer + OUTER >= layers)
        return STAGES - (layers - layer);
    return OUTER + (layer - OUTER) * (STAGES - 2 * OUTER) / (layers - 2 * OUTER);
}

/* Trials are numbered as they start. The slots of the embedding and the head come first. */
static void enlist(struct study *study, rq_sensitivity *probes, size_t count) {
    const rq_weights *weights = &study->model->weights;
    const size_t layers = study->model->architecture.layers;
    const struct member *founders[STAGES][2] = {0};
    for (size_t i = 0, layer = 0; i < weights->slot_count; i++) {
        rq_slot *slot = &weights->slots[i];
        layer += layer + 1 < layers && i == weights->layers[layer + 1].first_slot;
        rq_sensitivity *probe = bsearch(slot->tensor, probes, count, sizeof *probes, by_tensor);
        if (!probe)
            continue;
        struct member *member = &study->members[study->member_count++];
        *member = (struct member){probe, slot, layer, study->trial_count, 0};
        const struct member **founder =
            &founders[stage_of(layer, layers)][strstr(slot->tensor->name, ".mlp.") != NULL];
        if (i < weights->layers[0].first_slot)
            study->ends++;
        else if (*founder)
            member->trial = (*founder)->trial;
        else
            *founder = member;
        study->trial_count += member->trial == study->trial_count;
    }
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
    study->streams = rq_arena_buffer(arena, study->trial_count + 1, bytes, error);
    study->before = rq_arena_buffer(arena, 1, bytes, error);
    study->alone = rq_arena_buffer(arena, 1, bytes, error);
    study->predictions =
        rq_arena_alloc(arena, study->trial_count + 1, positions * sizeof(rq_prediction), error);
    return ids && study->streams && study->before && study->alone && study->predictions;
}

static bool measure(struct study *study, rq_sensitivity *probes, size_t count,
                    const rq_corpus *corpus, const rq_observer *observer, rq_arena *arena,
                    rq_error *error) {
    const size_t slots = study->model->weights.slot_count;
    if (!(study->members = rq_arena_alloc(arena, slots, sizeof *study->members, error)))
        return false;
    enlist(study, probes, count);
    if (!study->trial_count)
        return true;
    if (!take_sample(study, corpus, arena, error))
        return false;
    uint64_t bytes = 0;
    for (size_t i = 0; i < count; i++)
        bytes += rq_tensor_bytes(probes[i].tensor);
    study->effort = rq_effort_begin(observer, "measuring", bytes, total_work(study));
    return run_trials(study, arena, error) && rq_effort_end(&study->effort, error);
}

bool rq_measure_sensitivities(rq_sensitivity *probes, size_t count, const rq_checkpoint *source,
                              const rq_corpus *corpus, const rq_observer *observer,
                              rq_error *error) {
    struct study study = {.model = rq_model_open(source, corpus->window, error)};
    rq_arena arena = {0};
    const bool ok = study.model &&
                    rq_model_stream(study.model, rq_float_backend(source), NULL, error) &&
                    measure(&study, probes, count, corpus, observer, &arena, error);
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
