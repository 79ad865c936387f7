#include "verify/probe.h"

#include "base/dense.h"
#include "verify/ablation.h"
#include "verify/heads.h"

/* A sampled token costs about three times what the two full passes spend on one. */
enum { SAMPLED_ONE_IN = 32 };

struct rq_probe {
    rq_streamer *source, *model;
    rq_report *report;
    rq_model_error *found;
    rq_ablation ablation;
};

/* The effect of a slot's tensor, or NULL unless that differs from the source's. */
static rq_tensor_effect *suspect_at(const rq_probe *probe, size_t slot) {
    const rq_tensor_error *entry = rq_report_find(probe->report, probe->model->slots[slot].tensor);
    return entry && entry->stats.noise != 0 ? &probe->found->effects[entry - probe->report->tensors]
                                            : NULL;
}

static bool probe_embedding(rq_probe *probe, rq_error *error) {
    const rq_slot_range slots = probe->source->embedding;
    bool ok = rq_ablation_embed(&probe->ablation, error);
    for (size_t slot = slots.first; ok && slot < slots.end; slot++) {
        rq_tensor_effect *entry = suspect_at(probe, slot);
        ok = !entry || rq_ablate_embedding(&probe->ablation, slot, &entry->stream_error, error);
    }
    return ok;
}

rq_probe *rq_probe_begin(const rq_lane *source, const rq_lane *model, rq_model_error *found,
                         const rq_corpus *corpus, rq_arena *arena, rq_error *error) {
    const size_t tokens = rq_max(corpus->tokens.count / SAMPLED_ONE_IN, RQ_SAMPLE_WINDOW);
    const size_t windows = rq_ceil_div(tokens, rq_min(corpus->window, RQ_SAMPLE_WINDOW));
    rq_probe *probe = rq_arena_alloc(arena, 1, sizeof *probe, error);
    if (!probe)
        return NULL;
    *probe = (rq_probe){source->probed, model->probed, model->report, .found = found};
    if (!rq_ablation_begin(&probe->ablation, probe->source, probe->model, corpus, windows, arena,
                           error))
        return NULL;
    found->sampled_tokens = probe->ablation.sample.tokens.count;
    return probe_embedding(probe, error) ? probe : NULL;
}

/* Compares the two models' products on the source's inputs. */
struct comparison {
    const rq_probe *probe;
    rq_slot_range slots;
    rq_scratch outputs, expert;
    rq_error *error;
    bool ok;
};

/* The reference leaves a stack where it lies, so an expert is read for the occasion. */
static bool multiply(struct comparison *work, const rq_streamer *streamer, size_t index,
                     const rq_projection *shown, float *outputs) {
    const rq_slot *slot = &streamer->slots[index];
    const size_t rows = rq_slot_rows(slot), cols = rq_tensor_cols(slot->tensor);
    if (slot->matrix)
        return streamer->model->backend->checks.multiply(streamer->model->device, *slot->matrix,
                                                         shown->inputs, shown->count, outputs,
                                                         work->error);
    if (!rq_scratch_reserve(&work->expert, rows * cols * sizeof(float), work->error) ||
        !rq_tensor_read(slot->tensor, shown->expert * rows, rows, work->expert.data, work->error))
        return false;
    rq_apply_weights(work->expert.data, rows, cols, shown->inputs, shown->count, outputs);
    return true;
}

static bool compare_product(struct comparison *work, size_t slot, const rq_projection *shown,
                            rq_stats *stats) {
    const size_t count = shown->count * rq_slot_rows(&work->probe->source->slots[slot]);
    if (!rq_scratch_reserve(&work->outputs, 2 * count * sizeof(float), work->error))
        return false;
    float *exact = work->outputs.data, *rounded = exact + count;
    if (!multiply(work, work->probe->source, slot, shown, exact) ||
        !multiply(work, work->probe->model, slot, shown, rounded))
        return false;
    rq_measure(stats, exact, rounded, 1, count, rq_isa_best());
    return true;
}

static bool compare_products(void *context, const rq_projection *shown) {
    struct comparison *work = context;
    for (size_t slot = work->slots.first; work->ok && slot < work->slots.end; slot++) {
        const bool reads = rq_slot_reads(&work->probe->source->slots[slot], shown);
        rq_tensor_effect *entry = reads ? suspect_at(work->probe, slot) : NULL;
        work->ok = !entry || compare_product(work, slot, shown, &entry->output);
    }
    return work->ok;
}

static bool probe_block(rq_probe *probe, rq_blocks block, rq_error *error) {
    const rq_streamer *source = probe->source;
    const rq_slot_range slots = rq_streamer_slots(source, source->layer, block);
    struct comparison work = {probe, slots, .error = error, .ok = true};
    const rq_batch watched = {.watch = compare_products, .watch_context = &work};
    bool ok = rq_ablation_advance(&probe->ablation, block, watched, error) && work.ok;
    rq_scratch_free(&work.outputs);
    rq_scratch_free(&work.expert);

    for (size_t slot = slots.first; ok && slot < slots.end; slot++) {
        rq_tensor_effect *entry = suspect_at(probe, slot);
        if (entry && !source->slots[slot].first_row)
            ok = rq_ablate(&probe->ablation, block, slot, &entry->stream_error, error);
    }
    return ok;
}

bool rq_probe_layer(rq_probe *probe, rq_error *error) {
    return probe_block(probe, RQ_FIRST_BLOCK, error) && probe_block(probe, RQ_SECOND_BLOCK, error);
}

static int by_share(const void *left, const void *right) {
    const rq_tensor_effect *a = *(rq_tensor_effect *const *)left;
    const rq_tensor_effect *b = *(rq_tensor_effect *const *)right;
    const int order = rq_largest_first(a->kl_share, b->kl_share);
    return order ? order : (a > b) - (a < b);
}

/* Divides `rest` in proportion to the changes in the stream. */
static bool rank(const rq_probe *probe, double rest, rq_error *error) {
    rq_report *report = probe->report;
    rq_model_error *found = probe->found;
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
static double share_measured(const rq_probe *probe, const rq_ending *endings, size_t count,
                             size_t positions) {
    double sum = 0, rest = 1;
    for (size_t i = SUSPECTS; i < count; i++)
        sum += rq_mean_kl(&endings[i], positions);
    const double measured = rq_mean_kl(&endings[WHOLE], positions);
    const double whole = isnan(measured) ? INFINITY : fmax(measured, sum);
    for (size_t i = SUSPECTS; i < count; i++) {
        const double kl = rq_mean_kl(&endings[i], positions);
        if (kl != 0)
            suspect_at(probe, endings[i].slot)->kl_share = kl / whole;
        rest -= kl > 0 ? kl / whole : 0;
    }
    return fmax(rest, 0);
}

/* The final norm and the head have no stream after them, so their KL is measured. */
bool rq_probe_prediction(rq_probe *probe, const float *stream, rq_error *error) {
    const rq_ablation *ablation = &probe->ablation;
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
        endings[WHOLE] =
            (rq_ending){probe->model, ablation->ablated, .predictions = all + positions};
        for (size_t slot = slots.first; slot < slots.end; slot++) {
            endings[count] = (rq_ending){probe->source, ablation->after, all + count * positions,
                                         probe->model, slot};
            count += suspect_at(probe, slot) != NULL;
        }
        ok = rq_compare_heads(endings, count, NULL, positions, NULL, error) &&
             rank(probe, share_measured(probe, endings, count, positions), error);
    }
    rq_arena_free(&arena);
    return ok;
}
