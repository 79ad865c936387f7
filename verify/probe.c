#include "verify/probe.h"

#include "base/dense.h"
#include "verify/ablation.h"
#include "verify/heads.h"

/* A sampled token costs about three times what the two full passes spend on one. */
enum { SAMPLED_ONE_IN = 32 };

struct rq_probe {
    const rq_pair *pair;
    rq_ablation ablation;
};

rq_probe *rq_probe_open(const rq_pair *pair, const rq_corpus *corpus, rq_arena *arena,
                        rq_error *error) {
    const size_t tokens = rq_max(corpus->tokens.count / SAMPLED_ONE_IN, RQ_SAMPLE_WINDOW);
    const size_t windows = rq_ceil_div(tokens, rq_min(corpus->window, RQ_SAMPLE_WINDOW));
    rq_probe *probe = rq_arena_alloc(arena, 1, sizeof *probe, error);
    if (!probe || !rq_ablation_begin(&probe->ablation, pair->source, pair->floats, corpus, windows,
                                     arena, error))
        return NULL;
    probe->pair = pair;
    pair->report->model->sampled_tokens = probe->ablation.sample.tokens.count;
    return probe;
}

/* The entry of a slot's tensor, or NULL unless that differs from the source's. */
static rq_tensor_error *suspect_at(const rq_pair *pair, size_t slot) {
    rq_tensor_error *entry = rq_report_find(pair->report, pair->floats->slots[slot].tensor);
    return entry && entry->stats.noise != 0 ? entry : NULL;
}

bool rq_probe_embedding(rq_probe *probe, rq_error *error) {
    const rq_slot_range slots = probe->pair->source->embedding;
    bool ok = rq_ablation_embed(&probe->ablation, error);
    for (size_t slot = slots.first; ok && slot < slots.end; slot++) {
        rq_tensor_error *entry = suspect_at(probe->pair, slot);
        ok = !entry || rq_ablate_embedding(&probe->ablation, slot, &entry->stream_error, error);
    }
    return ok;
}

/* Compares the two models' products on the source's inputs. */
struct comparison {
    const rq_pair *pair;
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
    const size_t count = shown->count * rq_slot_rows(&work->pair->source->slots[slot]);
    if (!rq_scratch_reserve(&work->outputs, 2 * count * sizeof(float), work->error))
        return false;
    float *exact = work->outputs.data, *rounded = exact + count;
    if (!multiply(work, work->pair->source, slot, shown, exact) ||
        !multiply(work, work->pair->floats, slot, shown, rounded))
        return false;
    rq_measure(stats, exact, rounded, 1, count, rq_isa_best());
    return true;
}

static bool compare_products(void *context, const rq_projection *shown) {
    struct comparison *work = context;
    for (size_t slot = work->slots.first; work->ok && slot < work->slots.end; slot++) {
        const bool reads = rq_slot_reads(&work->pair->source->slots[slot], shown);
        rq_tensor_error *entry = reads ? suspect_at(work->pair, slot) : NULL;
        work->ok = !entry || compare_product(work, slot, shown, &entry->output);
    }
    return work->ok;
}

static bool probe_block(rq_probe *probe, rq_blocks block, rq_error *error) {
    const rq_streamer *source = probe->pair->source;
    const rq_slot_range slots = rq_streamer_slots(source, source->layer, block);
    struct comparison work = {probe->pair, slots, .error = error, .ok = true};
    const rq_batch watched = {.watch = compare_products, .watch_context = &work};
    bool ok = rq_ablation_advance(&probe->ablation, block, watched, error) && work.ok;
    rq_scratch_free(&work.outputs);
    rq_scratch_free(&work.expert);

    for (size_t slot = slots.first; ok && slot < slots.end; slot++) {
        rq_tensor_error *entry = suspect_at(probe->pair, slot);
        if (entry && !source->slots[slot].first_row)
            ok = rq_ablate(&probe->ablation, block, slot, &entry->stream_error, error);
    }
    return ok;
}

bool rq_probe_layer(rq_probe *probe, rq_error *error) {
    const rq_pair *pair = probe->pair;
    if (pair->floats != pair->model &&
        !rq_streamer_load_layer(pair->floats, pair->source->layer, RQ_BOTH_BLOCKS, error))
        return false;
    return probe_block(probe, RQ_FIRST_BLOCK, error) && probe_block(probe, RQ_SECOND_BLOCK, error);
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

/* The endings are the source's, the model's, and then one for each suspect. */
enum { WHOLE = 1, SUSPECTS };

/* Returns the share that is left for all other tensors. */
static double share_measured(const rq_pair *pair, const rq_ending *endings, size_t count,
                             size_t positions) {
    double sum = 0, rest = 1;
    for (size_t i = SUSPECTS; i < count; i++)
        sum += rq_mean_kl(&endings[i], positions);
    const double measured = rq_mean_kl(&endings[WHOLE], positions);
    const double whole = isnan(measured) ? INFINITY : fmax(measured, sum);
    for (size_t i = SUSPECTS; i < count; i++) {
        const double kl = rq_mean_kl(&endings[i], positions);
        if (kl != 0)
            suspect_at(pair, endings[i].slot)->kl_share = kl / whole;
        rest -= kl > 0 ? kl / whole : 0;
    }
    return fmax(rest, 0);
}

/* The final norm and the head have no stream after them, so their KL is measured. */
bool rq_probe_prediction(rq_probe *probe, const float *stream, rq_error *error) {
    const rq_pair *pair = probe->pair;
    const rq_ablation *ablation = &probe->ablation;
    const rq_slot_range slots = pair->source->prediction;
    const size_t positions = ablation->sample.tokens.count;
    const size_t room = SUSPECTS + slots.end - slots.first;
    rq_arena arena = {0};
    rq_ending *endings = rq_arena_alloc(&arena, room, sizeof *endings, error);
    rq_prediction *all = rq_arena_alloc(&arena, room * positions, sizeof *all, error);
    bool ok = endings && all;
    if (ok) {
        size_t count = SUSPECTS;
        rq_ablation_gather(ablation, stream, ablation->ablated);
        endings[0] = (rq_ending){pair->source, ablation->after, .predictions = all};
        endings[WHOLE] =
            (rq_ending){pair->floats, ablation->ablated, .predictions = all + positions};
        for (size_t slot = slots.first; slot < slots.end; slot++) {
            endings[count] = (rq_ending){pair->source, ablation->after, all + count * positions,
                                         pair->floats, slot};
            count += suspect_at(pair, slot) != NULL;
        }
        ok = rq_compare_heads(endings, count, NULL, positions, NULL, error) &&
             rank(pair->report, share_measured(pair, endings, count, positions), error);
    }
    rq_arena_free(&arena);
    return ok;
}
