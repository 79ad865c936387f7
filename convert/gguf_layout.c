#include <string.h>

#include "convert/export/changes.h"
#include "convert/export/gguf.h"
#include "convert/layout.h"
#include "formats/gguf/contents.h"
#include "quant/gguf/gguf.h"

/* Calibration makes its blocks of the source's values, in the source's order. */
static rq_held holding(const rq_layout *layout, const rq_item *item, const rq_tensor *source) {
    const rq_encoding stored = rq_gguf_encoding(item->type);
    const size_t cols = rq_tensor_cols(&item->tensor);
    rq_held held = {item->tensor.name, stored,
                    .is_fixed =
                        !item->may_quantize || (layout->is_calibrated && item->is_rescaled)};
    if (layout->is_calibrated && item->arrangement.columns)
        held.run = item->arrangement.run;
    /* The reader has made floats of a vector's blocks, or turned a matrix that it knows by name. */
    if (source->shape.rank < 2 || rq_tensor_cols(source) != cols) {
        held.is_fixed = true;
        held.kept = stored.codec == &rq_plain ? stored : source->encoding;
    }
    return held;
}

static void *copy_of(const void *data, size_t size, rq_arena *arena, rq_error *error) {
    void *copy = rq_arena_alloc(arena, 1, size, error);
    return copy ? memcpy(copy, data, size) : NULL;
}

/* Codes that only move to GGUF's blocks keep their packer, unless calibration may change them. */
static bool encode_items(const rq_layout *layout, const rq_plan *plan, rq_export_plan *files,
                         rq_error *error) {
    for (size_t i = 0; i < plan->tensor_count; i++) {
        const rq_encoding encoding = plan->tensors[i].encoding;
        rq_item *item = rq_holder_of(files, plan->origins[i].tensor);
        const rq_held *held = &plan->recipe->target.held[plan->origins[i].index];
        if (rq_encoding_equal(encoding, held->kept) &&
            (plan->origins[i].kept || !layout->is_calibrated))
            continue;
        if (!rq_gguf_store_as(files, item, encoding, error))
            return false;
    }
    return true;
}

static bool apply(const rq_layout *layout, const rq_plan *plan, bool bare, rq_export_plan *files,
                  rq_arena *arena, rq_error *error) {
    *files = layout->kept;
    files->arena = arena;
    files->items = copy_of(files->items, files->item_count * sizeof(rq_item), arena, error);
    files->gguf = copy_of(files->gguf, sizeof *files->gguf, arena, error);
    if (!files->items || !files->gguf || !encode_items(layout, plan, files, error))
        return false;
    rq_gguf_metadata *metadata = files->gguf;
    metadata->file_type = rq_recipe_file_type(plan->recipe);
    if (bare) {
        files->shard_bytes = 0;
    } else {
        metadata->imatrix = layout->imatrix;
        metadata->recipe = layout->recipe;
        metadata->recipe.preset = plan->recipe->preset;
        metadata->recipe.fitted = plan->recipe->is_fitted && !layout->recipe.target_bytes;
        metadata->recipe.method = plan->recipe->method_name;
        /* These two only keep their room, until they are known. */
        metadata->recipe.fingerprint = metadata->plan_xxh3 = 1;
    }
    return rq_gguf_place(files, error);
}

static bool mostly_keeps_blocks(const rq_plan *plan) {
    uint64_t kept = 0;
    for (size_t i = 0; i < plan->tensor_count; i++)
        if (plan->origins[i].kept && plan->tensors[i].encoding.codec != &rq_plain)
            kept += rq_shape_count(&plan->tensors[i].shape);
    return kept > rq_plan_parameters(plan) / 2;
}

/* No preset widens a small type, so its name could promise far more than the file holds. */
static bool label_by_types(const rq_plan *plan, rq_export_plan *files, rq_error *error) {
    const rq_recipe *recipe = plan->recipe;
    rq_mix_survey survey;
    rq_encoding *types =
        rq_arena_alloc(files->arena, plan->source->tensor_count, sizeof *types, error);
    if (!types ||
        !rq_mix_survey_make(&survey, plan->source, recipe->target.held, files->arena, error))
        return false;
    for (size_t i = 0; i < plan->tensor_count; i++)
        types[plan->origins[i].index] = plan->tensors[i].encoding;
    const rq_mix *nearest = rq_nearest_mix(&survey, types);
    if (nearest == recipe->mix)
        return true;
    rq_warn(files->observer,
            "most weights keep the source's types, so the file is labelled %s, and not %s",
            nearest->name, recipe->mix->name);
    files->gguf->file_type = nearest->file_type;
    return rq_gguf_place(files, error);
}

static bool apply_and_label(const rq_layout *layout, const rq_plan *plan, rq_export_plan *files,
                            rq_arena *arena, rq_error *error) {
    return apply(layout, plan, false, files, arena, error) &&
           (!mostly_keeps_blocks(plan) || label_by_types(plan, files, error));
}

static bool measure(void *layout, const rq_plan *plan, bool bare, uint64_t *bytes,
                    rq_error *error) {
    rq_arena arena = {0};
    rq_export_plan files;
    const bool ok = apply(layout, plan, bare, &files, &arena, error);
    *bytes = ok ? rq_export_bytes(&files) : 0;
    rq_arena_free(&arena);
    return ok;
}

bool rq_gguf_layout_open(rq_layout *layout, rq_target *target, rq_error *error) {
    rq_export_plan *kept = &layout->kept;
    const rq_checkpoint *source = kept->source;
    kept->is_exact = true;
    if (!rq_export_lay_out(kept, rq_is_plain_gguf(source) ? rq_gguf_list_copy : rq_gguf_list,
                           error))
        return false;
    rq_warn_of_omissions(kept, "gguf");

    rq_held *held = rq_arena_alloc(kept->arena, source->tensor_count, sizeof *held, error);
    size_t *holders = rq_arena_alloc(kept->arena, source->tensor_count, sizeof(size_t), error);
    if (!held || !holders)
        return false;
    for (size_t i = 0; i < kept->item_count; i++) {
        const rq_arrangement *arrangement = &kept->items[i].arrangement;
        for (size_t j = 0; j < arrangement->count; j++) {
            const rq_tensor *tensor = arrangement->sources[j];
            held[tensor - source->tensors] = holding(layout, &kept->items[i], tensor);
            holders[tensor - source->tensors] = i;
        }
    }
    kept->holders = holders;
    layout->apply = apply_and_label;
    target->held = held;
    target->measure = measure;
    target->context = layout;
    return true;
}
