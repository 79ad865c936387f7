#include "verify/probe.h"

#include <string.h>

#include "base/dense.h"
#include "verify/ablation.h"
#include "verify/heads.h"

/* A sampled token costs about three times what the two full passes spend on one. */
enum { SAMPLED_ONE_IN = 32 };

/* One of the source's products, kept for each model to repeat with its own tensor. */
struct product {
    size_t slot, expert, count;
    const float *inputs;
    float *outputs;
    struct product *next;
};

struct rq_probe {
    const rq_lanes *lanes;
    size_t text;
    rq_streamer *source;

    /* The source's way through the latest layer, which all the models share. The second block's
     * ablation also serves the two ends of the pass. */
    rq_ablation first_block, second_block;
    struct product *products, **last_product;
    rq_arena layer;
    rq_scratch outputs, expert;
};

static rq_model_error *findings(const rq_probe *probe, size_t lane) {
    return &probe->lanes->all[lane].report->texts[probe->text];
}

/* The effect of a slot's tensor, or NULL unless that differs from the source's. */
static rq_tensor_effect *suspect_at(const rq_probe *probe, size_t lane, size_t slot) {
    const rq_lane *own = &probe->lanes->all[lane];
    const rq_tensor_error *entry = rq_report_find(own->report, own->probed->slots[slot].tensor);
    if (!entry || entry->stats.noise == 0)
        return NULL;
    return &findings(probe, lane)->effects[entry - own->report->tensors];
}

static bool probe_embedding(rq_probe *probe, size_t lane, rq_error *error) {
    const rq_slot_range slots = probe->source->embedding;
    rq_ablation *ablation = &probe->second_block;
    ablation->other = probe->lanes->all[lane].probed;
    findings(probe, lane)->sampled_tokens = ablation->sample.tokens.count;
    bool ok = true;
    for (size_t slot = slots.first; ok && slot < slots.end; slot++) {
        rq_tensor_effect *effect = suspect_at(probe, lane, slot);
        ok = !effect || rq_ablate_embedding(ablation, slot, &effect->stream_error, error);
    }
    return ok;
}

rq_probe *rq_probe_begin(const rq_lanes *lanes, size_t text, const rq_corpus *corpus,
                         rq_arena *arena, rq_error *error) {
    const size_t tokens = rq_max(corpus->tokens.count / SAMPLED_ONE_IN, RQ_SAMPLE_WINDOW);
    const size_t windows = rq_ceil_div(tokens, rq_min(corpus->window, RQ_SAMPLE_WINDOW));
    rq_streamer *source = lanes->all->probed;
    rq_probe *probe = rq_arena_alloc(arena, 1, sizeof *probe, error);
    if (!probe)
        return NULL;
    *probe = (rq_probe){lanes, text, .source = source};
    if (!rq_ablation_begin(&probe->first_block, source, NULL, corpus, windows, arena, error) ||
        !rq_ablation_begin(&probe->second_block, source, NULL, corpus, windows, arena, error))
        return NULL;
    bool ok = rq_ablation_embed(&probe->second_block, error);
    for (size_t lane = 1; ok && lane < lanes->count; lane++)
        ok = probe_embedding(probe, lane, error);
    return ok ? probe : NULL;
}

void rq_probe_end(rq_probe *probe) {
    if (!probe)
        return;
    rq_arena_free(&probe->layer);
    rq_scratch_free(&probe->outputs);
    rq_scratch_free(&probe->expert);
}

/* A back end has no product of one expert, so that is read for the occasion. */
static bool multiply(rq_probe *probe, const rq_streamer *streamer, const struct product *product,
                     float *outputs, rq_error *error) {
    const rq_slot *slot = &streamer->slots[product->slot];
    const size_t rows = rq_slot_rows(slot), cols = rq_tensor_cols(slot->tensor);
    if (slot->matrix)
        return streamer->model->backend->checks.multiply(streamer->model->device, *slot->matrix,
                                                         product->inputs, product->count, outputs,
                                                         error);
    rq_arena arena = {0};
    rq_tensor stack = *slot->tensor;
    const bool ok = rq_slot_view(slot, &stack, &arena, error) &&
                    rq_scratch_reserve(&probe->expert, rows * cols * sizeof(float), error) &&
                    rq_tensor_read(&stack, product->expert * rows, rows, probe->expert.data, error);
    if (ok)
        rq_apply_weights(probe->expert.data, rows, cols, product->inputs, product->count, outputs);
    rq_arena_free(&arena);
    return ok;
}

static bool is_suspect_anywhere(const rq_probe *probe, size_t slot) {
    for (size_t lane = 1; lane < probe->lanes->count; lane++)
        if (suspect_at(probe, lane, slot))
            return true;
    return false;
}

static const float *copy_inputs(const rq_projection *shown, size_t cols, rq_arena *arena,
                                rq_error *error) {
    float *inputs = rq_arena_buffer(arena, shown->count, cols * sizeof(float), error);
    for (size_t t = 0; inputs && t < shown->count; t++)
        memcpy(inputs + t * cols, shown->inputs + t * shown->stride, cols * sizeof(float));
    return inputs;
}

struct recording {
    rq_probe *probe;
    rq_error *error;
    bool failed;
};

static bool record_inputs(void *context, const rq_projection *shown) {
    struct recording *recording = context;
    rq_probe *probe = recording->probe;
    const float *inputs = NULL;
    for (size_t i = probe->source->loaded.first; i < probe->source->loaded.end; i++) {
        const rq_slot *slot = &probe->source->slots[i];
        if (!rq_slot_reads(slot, shown) || !is_suspect_anywhere(probe, i))
            continue;
        if (!inputs)
            inputs =
                copy_inputs(shown, rq_tensor_cols(slot->tensor), &probe->layer, recording->error);
        struct product *product =
            rq_arena_alloc(&probe->layer, 1, sizeof *product, recording->error);
        if ((recording->failed = !inputs || !product))
            return false;
        *product = (struct product){i, shown->expert, shown->count, .inputs = inputs};
        *probe->last_product = product;
        probe->last_product = &product->next;
    }
    return true;
}

static bool advance(rq_probe *probe, rq_ablation *ablation, const rq_ablation *before,
                    rq_blocks block, rq_error *error) {
    struct recording recording = {probe, .error = error};
    const rq_batch watched = {.watch = record_inputs, .watch_context = &recording};
    memcpy(ablation->after, before->after, ablation->stream_size * sizeof(float));
    return rq_ablation_advance(ablation, block, watched, error) && !recording.failed;
}

static size_t outputs_of(const rq_probe *probe, const struct product *product) {
    return product->count * rq_slot_rows(&probe->source->slots[product->slot]);
}

static bool record_layer(rq_probe *probe, rq_error *error) {
    rq_arena_free(&probe->layer);
    probe->products = NULL;
    probe->last_product = &probe->products;
    bool ok = advance(probe, &probe->first_block, &probe->second_block, RQ_FIRST_BLOCK, error) &&
              advance(probe, &probe->second_block, &probe->first_block, RQ_SECOND_BLOCK, error);
    for (struct product *product = probe->products; ok && product; product = product->next) {
        product->outputs =
            rq_arena_buffer(&probe->layer, outputs_of(probe, product), sizeof(float), error);
        ok = product->outputs && multiply(probe, probe->source, product, product->outputs, error);
    }
    return ok;
}

static bool compare_products(rq_probe *probe, size_t lane, rq_error *error) {
    for (const struct product *product = probe->products; product; product = product->next) {
        rq_tensor_effect *effect = suspect_at(probe, lane, product->slot);
        const size_t count = outputs_of(probe, product);
        if (!effect)
            continue;
        if (!rq_scratch_reserve(&probe->outputs, count * sizeof(float), error) ||
            !multiply(probe, probe->lanes->all[lane].probed, product, probe->outputs.data, error))
            return false;
        rq_measure(&effect->output, product->outputs, probe->outputs.data, 1, count, rq_isa_best());
    }
    return true;
}

static bool ablate_block(rq_probe *probe, size_t lane, rq_ablation *ablation, rq_blocks block,
                         rq_error *error) {
    const rq_streamer *source = probe->source;
    const rq_slot_range slots = rq_streamer_slots(source, source->layer, block);
    ablation->other = probe->lanes->all[lane].probed;
    bool ok = true;
    for (size_t slot = slots.first; ok && slot < slots.end; slot++) {
        rq_tensor_effect *effect = suspect_at(probe, lane, slot);
        if (effect && !source->slots[slot].repeats)
            ok = rq_ablate(ablation, block, slot, &effect->stream_error, error);
    }
    return ok;
}

bool rq_probe_layer(rq_probe *probe, size_t lane, rq_error *error) {
    if (!lane)
        return record_layer(probe, error);
    return compare_products(probe, lane, error) &&
           ablate_block(probe, lane, &probe->first_block, RQ_FIRST_BLOCK, error) &&
           ablate_block(probe, lane, &probe->second_block, RQ_SECOND_BLOCK, error);
}

static int by_share(const void *left, const void *right) {
    const rq_tensor_effect *a = *(rq_tensor_effect *const *)left;
    const rq_tensor_effect *b = *(rq_tensor_effect *const *)right;
    const int order = rq_largest_first(a->kl_share, b->kl_share);
    return order ? order : (a > b) - (a < b);
}

/* Divides `rest` in proportion to the changes in the stream. */
static bool rank(const rq_probe *probe, size_t lane, double rest, rq_error *error) {
    rq_report *report = probe->lanes->all[lane].report;
    rq_model_error *found = findings(probe, lane);
    found->ranking =
        rq_arena_alloc(&report->arena, report->tensor_count, sizeof(rq_tensor_effect *), error);
    if (!found->ranking)
        return false;
    double total = 0;
    for (size_t i = 0; i < report->tensor_count; i++)
        total += isfinite(found->effects[i].stream_error) ? found->effects[i].stream_error : 0;
    for (size_t i = 0; i < report->tensor_count; i++) {
        rq_tensor_effect *entry = &found->effects[i];
        if (entry->stream_error != 0)
            entry->kl_share += rest * entry->stream_error / total;
        if (entry->kl_share != 0)
            found->ranking[found->ranked_count++] = entry;
    }
    qsort(found->ranking, found->ranked_count, sizeof(rq_tensor_effect *), by_share);
    return true;
}

/* The endings are the source's, the model's, and then one for each suspect. */
enum { WHOLE = 1, SUSPECTS };

/* Returns the share that is left for all other tensors. */
static double share_measured(const rq_probe *probe, size_t lane, const rq_ending *endings,
                             size_t count, size_t positions) {
    double sum = 0, rest = 1;
    for (size_t i = SUSPECTS; i < count; i++)
        sum += rq_mean_kl(&endings[i], positions);
    const double measured = rq_mean_kl(&endings[WHOLE], positions);
    const double whole = isnan(measured) ? INFINITY : fmax(measured, sum);
    for (size_t i = SUSPECTS; i < count; i++) {
        const double kl = rq_mean_kl(&endings[i], positions);
        if (kl != 0)
            suspect_at(probe, lane, endings[i].slot)->kl_share = kl / whole;
        rest -= kl > 0 ? kl / whole : 0;
    }
    return fmax(rest, 0);
}

/* The final norm and the head have no stream after them, so their KL is measured. */
bool rq_probe_prediction(rq_probe *probe, size_t lane, const float *stream, rq_error *error) {
    rq_streamer *model = probe->lanes->all[lane].probed;
    const rq_ablation *ablation = &probe->second_block;
    const rq_slot_range slots = probe->source->prediction;
    const size_t positions = ablation->sample.tokens.count;
    const size_t room = SUSPECTS + slots.end - slots.first;
    rq_arena arena = {0};
    rq_ending *endings = rq_arena_alloc(&arena, room, sizeof *endings, error);
    rq_prediction *all = rq_arena_alloc(&arena, room * positions, sizeof *all, error);
    bool ok = endings && all;
    if (ok) {
        size_t count = SUSPECTS;
        rq_ablation_gather(ablation, stream, ablation->ablated);
        endings[0] = (rq_ending){probe->source, ablation->after, .predictions = all};
        endings[WHOLE] = (rq_ending){model, ablation->ablated, .predictions = all + positions};
        for (size_t slot = slots.first; slot < slots.end; slot++) {
            endings[count] =
                (rq_ending){probe->source, ablation->after, all + count * positions, model, slot};
            count += suspect_at(probe, lane, slot) != NULL;
        }
        ok = rq_compare_heads(endings, count, NULL, positions, NULL, error) &&
             rank(probe, lane, share_measured(probe, lane, endings, count, positions), error);
    }
    rq_arena_free(&arena);
    return ok;
}
