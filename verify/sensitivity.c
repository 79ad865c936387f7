#include "verify/sensitivity.h"

#include <math.h>
#include <string.h>

#include "verify/ablation.h"
#include "verify/heads.h"
#include "verify/input_rounding.h"
#include "verify/surrogate.h"

/* Following each tensor's error to the end of the model would take too long. So a trial carries
 * the errors of a whole block, and its KL is shared out by what each did to the stream. A model is
 * cut into at most STAGES runs of layers, whose like blocks share a trial. That keeps the time in
 * proportion to the layers, and costs little, since neighbouring layers are alike. */
enum { WINDOWS = 4, STAGES = 8 };

/* The starts of other windows than the sample's show the surrogates their inputs. */
enum { GUIDE_WINDOWS = 12, GUIDE_WINDOW = 32 };

/* Errors are magnified, so that one block's KL stands far above that of rounding to bf16. */
static const float GAIN = 3;

/* What is known of a curve's tensor. Trials count from 1, in the order in which they start. */
struct member {
    size_t trial; /* 0 where the tensor does not run */
    double effect, kl;
};

struct study {
    const rq_allocation *allocation;
    struct member *members;       /* by curve */
    rq_streamer *source, *probed; /* the second has the members' surrogates */
    rq_corpus guide;
    float *guide_stream;
    rq_surrogate **surrogates; /* by slot */
    rq_ablation ablation;
    rq_ending *endings; /* the source's, and then each trial's */
    size_t trials, started;
    rq_effort effort;
};

static int by_tensor(const void *tensor, const void *curve) {
    const rq_tensor *a = tensor, *b = ((const rq_curve *)curve)->tensor;
    return (a > b) - (a < b);
}

/* NULL unless the slot is the first of a tensor that has a curve. */
static struct member *member_at(const struct study *study, size_t slot) {
    const rq_allocation *allocation = study->allocation;
    const rq_slot *own = &study->source->slots[slot];
    const rq_curve *curve =
        bsearch(own->tensor, allocation->curves, allocation->count, sizeof *curve, by_tensor);
    return curve && !own->repeats ? &study->members[curve - allocation->curves] : NULL;
}

static bool choose_guide(struct study *study, const rq_corpus *text, rq_arena *arena,
                         rq_error *error) {
    const size_t available = rq_max(text->tokens.count / text->window, 1);
    const size_t windows = rq_min(GUIDE_WINDOWS, available);
    const size_t span = rq_min(GUIDE_WINDOW, study->ablation.sample.window);
    const size_t count = rq_min(windows * span, text->tokens.count);
    const size_t row = rq_stream_width(rq_streamer_architecture(study->source));
    int32_t *ids = rq_arena_alloc(arena, count, sizeof *ids, error);
    study->guide = (rq_corpus){{ids, count}, .window = span};
    study->guide_stream = rq_arena_buffer(arena, count, row * sizeof(float), error);
    study->surrogates =
        rq_arena_alloc(arena, study->source->prediction.end, sizeof(rq_surrogate *), error);
    if (!ids || !study->guide_stream || !study->surrogates)
        return false;
    /* Of every four windows, the sample has the first. */
    for (size_t t = 0; t < count; t++) {
        const size_t place = t / span + t / span / 3 + 1, of = windows + (windows + 2) / 3;
        ids[t] = text->tokens.ids[place * available / of * text->window + t % span];
    }
    return rq_streamer_embed(study->source, ids, count, span, study->guide_stream, error);
}

/* A stack's surrogate gets no inputs: each expert has too few for feedback to gain much. */
static bool begin_surrogates(struct study *study, rq_slot_range range, rq_arena *arena,
                             rq_error *error) {
    const rq_slot *slots = study->source->slots;
    for (size_t slot = range.first; slot < range.end; slot++) {
        if (!member_at(study, slot))
            continue;
        const size_t capacity = slots[slot].matrix ? study->guide.tokens.count : 0;
        rq_surrogate *surrogate = study->surrogates[slot] =
            rq_surrogate_begin(slots[slot].tensor, RQ_PROBE_ENCODING, GAIN, capacity, arena, error);
        if (!surrogate)
            return false;
        for (size_t i = slot; i < range.end; i++)
            if (slots[i].tensor == slots[slot].tensor)
                study->probed->stand_ins[i] = &surrogate->tensor;
    }
    return true;
}

static bool keep_inputs(void *context, const rq_projection *shown) {
    const struct study *study = context;
    const rq_streamer *source = study->source;
    for (size_t slot = source->loaded.first; slot < source->loaded.end; slot++) {
        rq_surrogate *surrogate = study->surrogates[slot];
        if (!surrogate || !source->slots[slot].matrix ||
            !rq_slot_reads(&source->slots[slot], shown))
            continue;
        const size_t cols = rq_tensor_cols(surrogate->source);
        for (size_t t = 0; t < shown->count; t++)
            memcpy(surrogate->inputs + surrogate->count++ * cols, shown->inputs + t * shown->stride,
                   cols * sizeof(float));
    }
    return true;
}

static rq_batch guide_batch(struct study *study) {
    return (rq_batch){.count = study->guide.tokens.count,
                      .stream = study->guide_stream,
                      .watch = keep_inputs,
                      .watch_context = study};
}

static bool end_surrogates(struct study *study, rq_error *error) {
    for (size_t slot = study->source->loaded.first; slot < study->source->loaded.end; slot++) {
        rq_surrogate *surrogate = study->surrogates[slot];
        if (surrogate &&
            (!rq_surrogate_end_inputs(surrogate, error) ||
             !rq_effort_add(&study->effort, rq_encoding_work(surrogate->source), error)))
            return false;
    }
    return true;
}

static double pass_work(const struct study *study, size_t layer, rq_blocks block) {
    const rq_corpus *sample = &study->ablation.sample;
    return (double)sample->tokens.count *
           rq_token_work(rq_streamer_architecture(study->source), layer, block, sample->window);
}

/* Of the guide's pass, beside the sample's. */
static double guide_share(const struct study *study) {
    return (double)study->guide.tokens.count / (double)study->ablation.sample.tokens.count;
}

static double loading_work(const struct study *study, rq_slot_range slots) {
    double work = 0;
    for (size_t i = slots.first; i < slots.end; i++)
        work +=
            study->source->slots[i].repeats ? 0 : rq_loading_work(study->source->slots[i].tensor);
    return 2 * work;
}

/* A trial starts in the block of its first member, and passes through those after it. */
static double total_work(const struct study *study) {
    const rq_architecture *a = rq_streamer_architecture(study->source);
    const size_t positions = study->ablation.sample.tokens.count;
    double work = (double)((study->trials + 1) * positions) * (double)(a->candidates * a->hidden);
    for (size_t i = 0; i < study->allocation->count; i++)
        work += study->members[i].trial ? rq_encoding_work(study->allocation->curves[i].tensor) : 0;
    size_t started = study->started;
    for (size_t layer = 0; layer < a->layers; layer++)
        for (rq_blocks block = RQ_FIRST_BLOCK; block <= RQ_SECOND_BLOCK; block++) {
            const rq_slot_range slots = rq_streamer_slots(study->source, layer, block);
            size_t passes = 1 + started;
            for (size_t slot = slots.first; slot < slots.end; slot++) {
                const struct member *member = member_at(study, slot);
                passes += member != NULL;
                started = member ? rq_max(started, member->trial) : started;
            }
            work += loading_work(study, slots) +
                    ((double)passes + guide_share(study)) * pass_work(study, layer, block);
        }
    return work;
}

/* Adds to a trial's stream what the latest ablation changed. */
static void add_change(const struct study *study, size_t trial) {
    const rq_ablation *ablation = &study->ablation;
    for (size_t i = 0; i < ablation->stream_size; i++)
        study->endings[trial].stream[i] += ablation->ablated[i] - ablation->after[i];
}

static void start_trial(const struct study *study, size_t trial) {
    memcpy(study->endings[trial].stream, study->ablation.after,
           study->ablation.stream_size * sizeof(float));
}

static bool load_block(struct study *study, size_t layer, rq_blocks block, rq_arena *arena,
                       rq_error *error) {
    const rq_slot_range slots = rq_streamer_slots(study->source, layer, block);
    const rq_batch guide = guide_batch(study);
    if (!begin_surrogates(study, slots, arena, error) ||
        !rq_streamer_load_layer(study->source, layer, block, error) ||
        !rq_streamer_run(study->source, block, &guide, study->guide.window, error) ||
        !end_surrogates(study, error))
        return false;
    const double work =
        loading_work(study, slots) + guide_share(study) * pass_work(study, layer, block);
    return rq_streamer_load_layer(study->probed, layer, block, error) &&
           rq_effort_add(&study->effort, work, error);
}

static bool run_block(struct study *study, size_t layer, rq_blocks block, rq_error *error) {
    rq_ablation *ablation = &study->ablation;
    const double work = pass_work(study, layer, block);
    for (size_t trial = 0; trial <= study->started; trial++) {
        const rq_batch batch = {.count = ablation->sample.tokens.count,
                                .stream = study->endings[trial].stream};
        const bool ok =
            trial ? rq_streamer_run(study->source, block, &batch, ablation->sample.window, error)
                  : rq_ablation_advance(ablation, block, batch, error);
        if (!ok || !rq_effort_add(&study->effort, work, error))
            return false;
    }
    for (size_t slot = study->source->loaded.first; slot < study->source->loaded.end; slot++) {
        struct member *member = member_at(study, slot);
        if (!member)
            continue;
        if (!rq_ablate(ablation, block, slot, &member->effect, error) ||
            !rq_effort_add(&study->effort, work, error))
            return false;
        if (member->trial > study->started)
            start_trial(study, ++study->started);
        add_change(study, member->trial);
    }
    return true;
}

static bool run_layers(struct study *study, rq_error *error) {
    bool ok = true;
    for (size_t layer = 0; layer < rq_streamer_architecture(study->source)->layers; layer++)
        for (rq_blocks block = RQ_FIRST_BLOCK; ok && block <= RQ_SECOND_BLOCK; block++) {
            rq_arena arena = {0};
            ok = load_block(study, layer, block, &arena, error) &&
                 run_block(study, layer, block, error);
            rq_arena_free(&arena);
        }
    return ok;
}

/* Each table has a trial to itself. So has the head, which may be one of them. */
static bool start_tables(struct study *study, rq_arena *arena, rq_error *error) {
    if (!rq_ablation_embed(&study->ablation, error) ||
        !begin_surrogates(study, study->source->embedding, arena, error))
        return false;
    for (size_t trial = 1; trial <= study->started; trial++)
        start_trial(study, trial);
    for (size_t slot = 0; slot < study->source->embedding.end; slot++) {
        const struct member *member = member_at(study, slot);
        if (!member)
            continue;
        if (!rq_ablate_embedding(&study->ablation, slot, &(double){0}, error))
            return false;
        add_change(study, member->trial);
    }
    return true;
}

/* The head is in f32, because GPT-2's logits lose more to bf16 than to a block's errors. */
static bool reopen_for_heads(struct study *study, rq_error *error) {
    const rq_checkpoint *checkpoint = study->source->model->checkpoint;
    rq_streamer **const both[] = {&study->source, &study->probed};
    for (size_t i = 0; i < RQ_COUNT(both); i++) {
        rq_streamer_close(*both[i]);
        *both[i] = rq_streamer_open(checkpoint, study->ablation.sample.window,
                                    rq_float_backend(checkpoint), NULL, error);
        if (!*both[i])
            return false;
    }
    for (size_t i = 0; i <= study->trials; i++)
        study->endings[i].model = study->source;
    return true;
}

static bool prepare_head(struct study *study, rq_arena *arena, rq_error *error) {
    const size_t head = rq_streamer_head(study->source);
    const struct member *member = member_at(study, head);
    if (!member)
        return true;
    study->endings[member->trial].lender = study->probed;
    study->endings[member->trial].slot = head;

    rq_batch guide = guide_batch(study);
    guide.logits = rq_arena_buffer(arena, guide.count, sizeof(float), error);
    if (!guide.logits || !begin_surrogates(study, study->source->prediction, arena, error) ||
        !rq_streamer_load_head(study->source, 0, 1, error) ||
        !rq_streamer_predict(study->source, &guide, error))
        return false;

    rq_curve *curve = &study->allocation->curves[member - study->members];
    const rq_surrogate *surrogate = study->surrogates[head];
    if (!curve->weighs_inputs || !surrogate->count)
        return end_surrogates(study, error);
    const size_t count = surrogate->count, cols = rq_tensor_cols(curve->tensor);
    float *inputs = rq_arena_buffer(arena, count, cols * sizeof *inputs, error);
    if (!inputs)
        return false;
    memcpy(inputs, surrogate->inputs, count * cols * sizeof *inputs);
    return end_surrogates(study, error) &&
           rq_add_input_noise(curve, study->allocation->points, surrogate,
                              rq_dense_of(inputs, count, cols), error);
}

static void share_out(const struct study *study) {
    struct member *end = study->members + study->allocation->count;
    for (size_t trial = 1; trial <= study->trials; trial++) {
        const double kl = rq_mean_kl(&study->endings[trial], study->ablation.sample.tokens.count);
        double effects = 0;
        for (const struct member *member = study->members; member < end; member++)
            effects += member->trial == trial ? member->effect : 0;
        for (struct member *member = study->members; member < end; member++)
            if (member->trial == trial)
                member->kl = kl / (GAIN * GAIN) * member->effect / effects;
    }
}

/* The first and last layers are the least like their neighbours, so each is a stage of its own. */
static size_t stage_of(size_t layer, size_t layers) {
    enum { OUTER = 1 };
    if (layer < OUTER)
        return layer;
    if (layer + OUTER >= layers)
        return STAGES - (layers - layer);
    return OUTER + (layer - OUTER) * (STAGES - 2 * OUTER) / (layers - 2 * OUTER);
}

/* Puts the members among some slots in `*trial`, which gets its number with the first of them. */
static void enlist(struct study *study, rq_slot_range slots, size_t *trial) {
    for (size_t slot = slots.first; slot < slots.end; slot++) {
        struct member *member = member_at(study, slot);
        if (!member || member->trial)
            continue;
        if (!*trial)
            *trial = ++study->trials;
        *member = (struct member){*trial, .effect = 1};
    }
}

static void plan_trials(struct study *study) {
    const rq_streamer *source = study->source;
    const size_t layers = rq_streamer_architecture(source)->layers;
    for (size_t slot = 0; slot < source->embedding.end; slot++)
        enlist(study, (rq_slot_range){slot, slot + 1}, &(size_t){0});
    enlist(study, source->prediction, &(size_t){0});
    study->started = study->trials;

    size_t trials[STAGES][2] = {0};
    for (size_t layer = 0; layer < layers; layer++)
        for (rq_blocks block = RQ_FIRST_BLOCK; block <= RQ_SECOND_BLOCK; block++)
            enlist(study, rq_streamer_slots(source, layer, block),
                   &trials[stage_of(layer, layers)][block - RQ_FIRST_BLOCK]);
}

static bool allocate_endings(struct study *study, rq_arena *arena, rq_error *error) {
    const rq_ablation *ablation = &study->ablation;
    const size_t count = study->trials + 1, positions = ablation->sample.tokens.count;
    float *streams =
        rq_arena_buffer(arena, study->trials, ablation->stream_size * sizeof(float), error);
    rq_prediction *predictions =
        rq_arena_alloc(arena, count * positions, sizeof *predictions, error);
    study->endings = rq_arena_alloc(arena, count, sizeof(rq_ending), error);
    if (!streams || !predictions || !study->endings)
        return false;
    for (size_t i = 0; i < count; i++)
        study->endings[i] = (rq_ending){
            study->source, i ? streams + (i - 1) * ablation->stream_size : ablation->after,
            .predictions = predictions + i * positions};
    return true;
}

static bool run_trials(struct study *study, const rq_corpus *text, const rq_observer *observer,
                       rq_arena *arena, rq_error *error) {
    plan_trials(study);
    if (!study->trials)
        return true;
    if (!rq_ablation_begin(&study->ablation, study->source, study->probed, text, WINDOWS, arena,
                           error) ||
        !allocate_endings(study, arena, error) || !choose_guide(study, text, arena, error))
        return false;
    uint64_t bytes = 0;
    for (size_t i = 0; i < study->allocation->count; i++)
        bytes += rq_tensor_bytes(study->allocation->curves[i].tensor);
    study->effort = rq_effort_begin(observer, "measuring", bytes, total_work(study));

    if (!start_tables(study, arena, error) || !run_layers(study, error))
        return false;
    if (!reopen_for_heads(study, error) || !prepare_head(study, arena, error) ||
        !rq_compare_heads(study->endings, study->trials + 1, NULL,
                          study->ablation.sample.tokens.count, &study->effort, error))
        return false;
    share_out(study);
    return rq_effort_end(&study->effort, error);
}

static bool measure(struct study *study, const rq_checkpoint *source, const rq_corpus *text,
                    const rq_observer *observer, rq_arena *arena, rq_error *error) {
    const rq_backend *backend = rq_bf16_backend() ? rq_bf16_backend() : rq_float_backend(source);
    const size_t context = rq_min(text->window, RQ_SAMPLE_WINDOW);
    study->source = rq_streamer_open(source, context, backend, NULL, error);
    study->probed = study->source ? rq_streamer_open(source, context, backend, NULL, error) : NULL;
    const bool ok = study->probed && run_trials(study, text, observer, arena, error);
    rq_streamer_close(study->source);
    rq_streamer_close(study->probed);
    return ok;
}

/* 0 where the text could not tell. */
static double measured_sensitivity(const struct study *study, size_t curve) {
    const double value = study->members[curve].kl / study->allocation->curves[curve].baseline.noise;
    return isnormal(value) && value > 0 ? value : 0;
}

/* What was not measured keeps its prior, brought to the scale of what was. A text that is mostly
 * repeats says little of others, so it moves the priors only part of the way. */
static void replace_priors(const struct study *study, float variety) {
    const double trust = fmin(2 * variety, 1);
    rq_curve *curves = study->allocation->curves;
    double measured = 0, guessed = 0;
    for (size_t i = 0; i < study->allocation->count; i++) {
        measured += measured_sensitivity(study, i);
        guessed += measured_sensitivity(study, i) ? curves[i].sensitivity : 0;
    }
    for (size_t i = 0; measured && i < study->allocation->count; i++) {
        const double own = measured_sensitivity(study, i);
        const double prior = curves[i].sensitivity * measured / guessed;
        curves[i].sensitivity = own ? pow(own, trust) * pow(prior, 1 - trust) : prior;
    }
}

bool rq_measure_sensitivities(const rq_allocation *allocation, const rq_checkpoint *source,
                              const rq_corpus *text, const rq_observer *observer, rq_error *error) {
    rq_arena arena = {0};
    struct study study = {allocation, .members = rq_arena_alloc(&arena, allocation->count,
                                                                sizeof(struct member), error)};
    float variety;
    const bool ok = study.members && rq_corpus_variety(text, &variety, error) &&
                    measure(&study, source, text, observer, &arena, error);
    if (ok)
        replace_priors(&study, variety);
    rq_arena_free(&arena);
    return ok;
}
