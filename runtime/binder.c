#include "runtime/binder.h"

#include "model/family.h"

bool rq_has_module(const rq_binder *binder, rq_module module) {
    return rq_names_of(binder->a->family->naming, module);
}

bool rq_is_whole(const rq_binder *binder, rq_module whole, rq_module part) {
    const rq_address address = {part, binder->layer, ".weight"};
    return rq_has_module(binder, whole) && !rq_checkpoint_find_at(binder->checkpoint, address);
}

static bool add_slot(rq_binder *binder, const rq_shape *shape, rq_slot slot) {
    rq_weights *weights = binder->weights;
    const rq_tensor *tensor = slot.tensor;
    if (!rq_require_weights(tensor, shape, binder->error))
        return false;
    for (size_t i = weights->layers[binder->layer].first_slot; i < weights->slot_count; i++)
        slot.repeats |= slot.part.count && weights->slots[i].tensor == tensor;
    weights->slots = rq_arena_grow(binder->arena, weights->slots, weights->slot_count, sizeof slot,
                                   binder->error);
    if (weights->slots)
        weights->slots[weights->slot_count++] = slot;
    return weights->slots;
}

void rq_bind(rq_binder *binder, rq_module module, const char *suffix, rq_shape shape,
             rq_slot slot) {
    if (!binder->ok)
        return;
    const rq_checkpoint *checkpoint = slot.stack ? binder->experts : binder->checkpoint;
    const rq_address address = {module, binder->layer, suffix};
    slot.module = module;
    if (!slot.tensor)
        slot.tensor = rq_checkpoint_find_at(checkpoint, address);
    if (!slot.tensor && slot.stack) /* transformers' fused experts are no module's weight */
        slot.tensor = rq_checkpoint_find_at(checkpoint, (rq_address){module, binder->layer, ""});
    binder->ok = slot.tensor ? add_slot(binder, &shape, slot)
                             : rq_fail(binder->error, "%s: it has no tensor %s", checkpoint->path,
                                       rq_name_at(binder->a->family->naming, address).text);
}

void rq_bind_vector(rq_binder *binder, rq_module module, const char *suffix, size_t size,
                    const float **vector) {
    rq_bind(binder, module, suffix, (rq_shape){1, {size}}, (rq_slot){.vector = vector});
}

void rq_bind_gains(rq_binder *binder, rq_module module, size_t size, const float **gains) {
    rq_bind(binder, module, ".weight", (rq_shape){1, {size}},
            (rq_slot){.vector = gains, .addend = binder->a->centred_norms});
}

void rq_bind_norm(rq_binder *binder, rq_module module, rq_norm *norm) {
    rq_bind_gains(binder, module, binder->a->hidden, &norm->weight);
    if (binder->a->norm_type == RQ_LAYER_NORM)
        rq_bind_vector(binder, module, ".bias", binder->a->hidden, &norm->bias);
}

void rq_bind_matrix(rq_binder *binder, rq_module module, size_t rows, size_t cols,
                    const rq_matrix **matrix) {
    rq_bind(binder, module, ".weight", (rq_shape){2, {rows, cols}}, (rq_slot){.matrix = matrix});
}

void rq_bind_linear(rq_binder *binder, rq_module module, size_t rows, size_t cols, bool biased,
                    rq_linear *linear) {
    rq_bind_matrix(binder, module, rows, cols, &linear->weight);
    if (biased)
        rq_bind_vector(binder, module, ".bias", rows, &linear->bias);
}

rq_subset rq_select_runs(rq_binder *binder, size_t groups, size_t period, const rq_run *runs) {
    rq_subset selection = {0};
    uint32_t *order =
        binder->ok ? rq_arena_alloc(binder->arena, groups * period, sizeof *order, binder->error)
                   : NULL;
    for (const rq_run *run = runs; order && run->count; run++)
        for (size_t i = 0; i < groups * run->count; i++)
            order[selection.count++] =
                (uint32_t)(i / run->count * period + run->first + i % run->count);
    selection.order = order;
    binder->ok = order;
    return selection;
}
