#include "verify/probe.h"

#include <string.h>

#include "base/dense.h"
#include "verify/heads.h"

/* The sample is the first SPAN tokens of some windows. Each costs about three times what the two
 * full passes spend on a token, so it is a small part of the text. */
enum { SPAN = 128, SAMPLED_ONE_IN = 32 };

/* A tensor of the loaded layer that differs from the source's. */
struct suspect {
    const rq_slot *source, *model;
    rq_tensor_error *entry;
    float *outputs; /* of the source's tensor, in the order of the taps; NULL for a vector */
    size_t tapped;  /* how many of them have passed */
};

struct rq_probe {
    const rq_pair *pair;
    rq_corpus sample; /* with no ids */
    size_t stride;    /* from one sampled window to the next, in tokens */
    size_t hidden;
    float *before, *after, *swapped; /* streams of the sample, around a block */

    /* Of a block. */
    struct suspect *suspects, *current;
    size_t suspect_count;
    float *outputs;
};

rq_probe *rq_probe_open(const rq_pair *pair, const rq_corpus *corpus, rq_arena *arena,
                        rq_error *error) {
    const size_t tokens = corpus->tokens.count, span = rq_min(corpus->window, SPAN);
    const size_t windows = rq_ceil_div(tokens, corpus->window);
    const size_t taken = rq_min(rq_ceil_div(rq_max(tokens / SAMPLED_ONE_IN, SPAN), span), windows);
    const size_t stride = windows / taken * corpus->window;
    const size_t count = (taken - 1) * span + rq_min(span, tokens - (taken - 1) * stride);
    const size_t hidden = pair->source->architecture.hidden;
    rq_probe *probe = rq_arena_alloc(arena, 1, sizeof *probe, error);
    float *streams = rq_arena_buffer(arena, 3 * count, hidden * sizeof(float), error);
    if (!probe || !streams)
        return NULL;
    *probe = (rq_probe){pair,
                        {{NULL, count}, .window = span},
                        stride,
                        hidden,
                        .before = streams,
                        .after = streams + count * hidden,
                        .swapped = streams + 2 * count * hidden};
    pair->report->model->sampled_tokens = count;
    return probe;
}

static void gather(const rq_probe *probe, float *sample, const float *stream) {
    const size_t span = probe->sample.window, hidden = probe->hidden;
    for (size_t t = 0; t < probe->sample.tokens.count; t++)
        memcpy(sample + t * hidden, stream + (t / span * probe->stride + t % span) * hidden,
               hidden * sizeof(float));
}

static void blame(const rq_probe *probe, rq_tensor_error *entry) {
    const size_t count = probe->sample.tokens.count;
    entry->stream_error =
        rq_relative_error(probe->after, probe->swapped, count, probe->hidden) / (double)count;
}

void rq_probe_embedding(rq_probe *probe, const float *source, const float *model) {
    const rq_pair *pair = probe->pair;
    rq_tensor_error *entry = rq_report_find(pair->report, pair->model->weights.embedding_tensor);
    gather(probe, probe->after, source);
    gather(probe, probe->swapped, model);
    if (entry)
        blame(probe, entry);
}

/* Returns how many outputs it wrote. */
static size_t multiply(const rq_tapped *product, float *outputs) {
    const size_t rows = rq_tensor_rows(product->tensor);
    rq_apply_weights(product->weights, rows, rq_tensor_cols(product->tensor), product->inputs,
                     product->count, outputs);
    return product->count * rows;
}

static void record_outputs(void *context, const rq_tapped *product) {
    rq_probe *probe = context;
    for (struct suspect *s = probe->suspects; s < probe->suspects + probe->suspect_count; s++)
        if (s->source->tensor == product->tensor)
            s->tapped += multiply(product, s->outputs + s->tapped);
}

/* All that comes before the swapped tensor is the source's, so its taps repeat the source's. */
static void compare_outputs(void *context, const rq_tapped *product) {
    rq_probe *probe = context;
    struct suspect *suspect = probe->current;
    if (product->tensor != suspect->model->tensor)
        return;
    const size_t count = multiply(product, probe->outputs);
    rq_measure(&suspect->entry->output, suspect->outputs + suspect->tapped, probe->outputs, 1,
               count, rq_isa_best());
    suspect->tapped += count;
}

static bool run_block(rq_probe *probe, rq_blocks block, float *stream,
                      void (*tap)(void *, const rq_tapped *), rq_error *error) {
    memcpy(stream, probe->before, probe->sample.tokens.count * probe->hidden * sizeof(float));
    const rq_batch batch = {.stream = stream, .tap = tap, .tap_context = probe};
    return rq_corpus_run_layer(&probe->sample, probe->pair->source, &batch, block, error);
}

#define EXCHANGE(type, a, b) \
    do {                     \
        type held = (a);     \
        (a) = (b);           \
        (b) = held;          \
    } while (0)

/* Both are on the reference, whose weights belong to no device. */
static void exchange(const rq_slot *a, const rq_slot *b) {
    if (a->matrix)
        EXCHANGE(const rq_matrix *, *a->matrix, *b->matrix);
    else if (a->stack)
        EXCHANGE(const rq_stack *, *a->stack, *b->stack);
    else
        EXCHANGE(const float *, *a->vector, *b->vector);
}

static bool find_suspects(rq_probe *probe, const rq_slot *source, const rq_slot *model,
                          size_t count, rq_arena *arena, rq_error *error) {
    const size_t tokens = probe->sample.tokens.count;
    const size_t routes = probe->pair->source->architecture.mixture.routes;
    size_t widest = 0;
    probe->suspect_count = 0;
    if (!(probe->suspects = rq_arena_alloc(arena, count, sizeof *probe->suspects, error)))
        return false;
    for (size_t i = 0; i < count; i++) {
        struct suspect suspect = {source + i, model + i,
                                  .entry = rq_report_find(probe->pair->report, model[i].tensor)};
        if (!suspect.entry || suspect.entry->stats.noise == 0)
            continue;
        const size_t rows = rq_tensor_rows(model[i].tensor);
        if (!model[i].vector &&
            !(suspect.outputs = rq_arena_buffer(arena, tokens * (model[i].stack ? routes : 1),
                                                rows * sizeof(float), error)))
            return false;
        widest = rq_max(widest, rows);
        probe->suspects[probe->suspect_count++] = suspect;
    }
    return (probe->outputs =
                rq_arena_buffer(arena, probe->sample.window * widest, sizeof(float), error));
}

/* Takes `before` through the block. */
static bool probe_block(rq_probe *probe, rq_blocks block, const rq_slot *source,
                        const rq_slot *model, size_t count, rq_error *error) {
    rq_arena arena = {0};
    bool ok = find_suspects(probe, source, model, count, &arena, error) &&
              run_block(probe, block, probe->after, record_outputs, error);
    for (size_t i = 0; ok && i < probe->suspect_count; i++) {
        struct suspect *suspect = probe->current = &probe->suspects[i];
        suspect->tapped = 0;
        exchange(suspect->source, suspect->model);
        ok = run_block(probe, block, probe->swapped, compare_outputs, error);
        exchange(suspect->source, suspect->model);
        blame(probe, suspect->entry);
    }
    EXCHANGE(float *, probe->before, probe->after);
    rq_arena_free(&arena);
    return ok;
}

bool rq_probe_layer(rq_probe *probe, const float *stream, rq_error *error) {
    const rq_pair *pair = probe->pair;
    const size_t index = pair->source->layer;
    const rq_layer *layer = &pair->source->weights.layers[index];
    const rq_slot *source = pair->source->weights.slots + layer->first_slot;
    const rq_slot *model =
        pair->floats->weights.slots + pair->floats->weights.layers[index].first_slot;
    size_t second = 0; /* a block's slots start with its norm */
    while (source[second].vector != &layer->feed_forward.norm.weight &&
           source[second].vector != &layer->mixture.norm.weight)
        second++;
    gather(probe, probe->before, stream);
    return (pair->floats == pair->model || rq_model_load_layer(pair->floats, index, error)) &&
           probe_block(probe, RQ_FIRST_BLOCK, source, model, second, error) &&
           probe_block(probe, RQ_SECOND_BLOCK, source + second, model + second,
                       layer->slot_count - second, error);
}

static int by_share(const void *left, const void *right) {
    const rq_tensor_error *a = *(rq_tensor_error *const *)left;
    const rq_tensor_error *b = *(rq_tensor_error *const *)right;
    const int order = rq_largest_first(a->kl_share, b->kl_share);
    return order ? order : (a > b) - (a < b);
}

/* Divides `rest` in proportion to the changes in the stream. */
static bool rank(rq_report *report, double rest, rq_error *error) {
    rq_model_error *found = report->model;
    found->ranking =
        rq_arena_alloc(&report->arena, report->tensor_count, sizeof(rq_tensor_error *), error);
    if (!found->ranking)
        return false;
    double total = 0;
    for (size_t i = 0; i < report->tensor_count; i++)
        total += isfinite(report->tensors[i].stream_error) ? report->tensors[i].stream_error : 0;
    for (size_t i = 0; i < report->tensor_count; i++) {
        rq_tensor_error *entry = &report->tensors[i];
        if (entry->stream_error != 0)
            entry->kl_share += rest * entry->stream_error / total;
        if (entry->kl_share != 0)
            found->ranking[found->ranked_count++] = entry;
    }
    qsort(found->ranking, found->ranked_count, sizeof(rq_tensor_error *), by_share);
    return true;
}

/* The final norm and the head have no stream after them, so their KL is measured. */
bool rq_probe_head(rq_probe *probe, const float *source, const float *model, rq_error *error) {
    enum { SOURCE, NORM, HEAD, WHOLE, ENDINGS };
    const rq_pair *pair = probe->pair;
    const rq_weights *weights = &pair->model->weights;
    const rq_backend *reference = &rq_reference_backend;
    const size_t count = probe->sample.tokens.count;
    gather(probe, probe->before, source);
    gather(probe, probe->swapped, model);
    rq_arena arena = {0};
    rq_prediction *all = rq_arena_alloc(&arena, ENDINGS * count, sizeof *all, error);
    if (!all)
        return false;
    const rq_ending endings[ENDINGS] = {
        {pair->source, reference, probe->before, all, NULL},
        {pair->model, reference, probe->before, all + NORM * count,
         pair->source->weights.head_tensor},
        {pair->source, reference, probe->before, all + HEAD * count, weights->head_tensor},
        {pair->model, reference, probe->swapped, all + WHOLE * count, NULL},
    };
    const bool ok = rq_compare_heads(endings, ENDINGS, NULL, count, NULL, error);
    double kl[ENDINGS] = {0};
    for (size_t i = 0; i < ENDINGS * count; i++)
        kl[i / count] += all[i].kl;
    rq_arena_free(&arena);

    const rq_tensor *const tensors[] = {[NORM] = weights->slots->tensor, weights->head_tensor};
    const double whole = isnan(kl[WHOLE]) ? INFINITY : fmax(kl[WHOLE], kl[NORM] + kl[HEAD]);
    double rest = 1;
    for (size_t i = NORM; i <= HEAD; i++) {
        rq_tensor_error *entry = rq_report_find(pair->report, tensors[i]);
        if (entry && entry->stats.noise != 0 && kl[i] != 0) {
            entry->kl_share = kl[i] / whole;
            rest -= isnan(kl[i]) ? 0 : entry->kl_share;
        }
    }
    return ok && rank(pair->report, fmax(rest, 0), error);
}
