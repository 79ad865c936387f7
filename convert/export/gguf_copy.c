/* From a GGUF to a GGUF: the source's keys and tensors, in its order. Each item reads the stored
 * tensor itself, so nothing that the reader undoes has to be done again. */
#include "convert/export/gguf.h"
#include "convert/export/gguf_naming.h"
#include "formats/gguf/contents.h"
#include "quant/gguf/gguf.h"

static int by_place(const void *left, const void *right) {
    const uint64_t a = ((const rq_gguf_value *)left)->offset,
                   b = ((const rq_gguf_value *)right)->offset;
    return (a > b) - (a < b);
}

static bool copy_keys(rq_export_plan *plan, const rq_gguf_header *header, rq_error *error) {
    const size_t count = header->value_count;
    rq_gguf_value *values = rq_arena_alloc(plan->arena, count, sizeof *values, error);
    rq_gguf_builder builder;
    if (!values || !rq_gguf_begin(&builder, NULL, error))
        return false;
    qsort(memcpy(values, header->values, count * sizeof *values), count, sizeof *values, by_place);
    bool ok = true;
    for (const rq_gguf_value *value = values; ok && value < values + count; value++)
        if (!rq_gguf_is_stale_key(value->key) && !rq_starts_with(value->key, "split."))
            ok = rq_gguf_copy_key(&builder, header, value, error);
    plan->gguf->alignment =
        rq_gguf_size(rq_gguf_find(header, "general.alignment"), RQ_GGUF_ALIGNMENT);
    return rq_gguf_finish_keys(&builder, &plan->gguf->keys, plan->arena, error) && ok;
}

static bool arrange(const rq_export_plan *plan, const rq_gguf_model *model,
                    const rq_gguf_stored *stored, rq_item *item, rq_error *error) {
    for (size_t i = 0; i < stored->count; i++) {
        const rq_tensor *logical = stored->logical[i];
        const rq_module_names *names = model->family && item->may_quantize
                                           ? rq_names_of(model->family->naming, logical->module)
                                           : NULL;
        if (!rq_gguf_arrange(&item->arrangement, logical,
                             names ? names->changes & model->changes : 0, &model->sizes,
                             plan->arena, error))
            return false;
    }
    return true;
}

static bool add_stored(rq_export_plan *plan, const rq_gguf_model *model,
                       const rq_gguf_stored *stored, rq_error *error) {
    const rq_tensor *tensor = stored->tensor;
    rq_item item = {*tensor,
                    stored->count ? rq_item_of(plan, stored->logical[0]).outcome
                                  : rq_arena_alloc(plan->arena, 1, sizeof(rq_outcome), error),
                    .may_quantize =
                        stored->count && rq_gguf_may_quantize(model->architecture, tensor),
                    .is_rescaled = stored->is_scaled};
    if (!item.outcome || !arrange(plan, model, stored, &item, error))
        return false;
    if (!stored->count)
        item.outcome->source = tensor;
    /* Encodings hold matrices, so a vector of blocks is copied as one row. */
    if (tensor->shape.rank == 1 && rq_tensor_is_quantized(tensor))
        item.tensor.shape = (rq_shape){2, {1, rq_tensor_cols(tensor)}};
    if (stored->count && tensor->shape.rank == 3 && stored->logical[0]->shape.rank == 2 &&
        stored->logical[0]->whole) {
        item.heads = tensor->shape.dims[0];
        item.tensor.shape = stored->logical[0]->shape;
    }
    if (!rq_gguf_store_as(plan, &item, tensor->encoding, error))
        return false;
    item.pieces[0].entry.shape = tensor->shape;
    if (!rq_export_add_item(plan, &item, NULL, error))
        return false;
    for (size_t i = 1; i < stored->count; i++)
        rq_item_of(plan, stored->logical[i]).outcome->form = item.outcome->form;
    return true;
}

bool rq_gguf_list_copy(rq_export_plan *plan, rq_error *error) {
    rq_gguf_contents contents;
    if (!(plan->gguf = rq_arena_alloc(plan->arena, 1, sizeof *plan->gguf, error)) ||
        !rq_gguf_list_contents(&contents, plan->source, plan->arena, error) ||
        !copy_keys(plan, contents.model->header, error))
        return false;
    for (size_t i = 0; i < contents.count; i++)
        if (!add_stored(plan, contents.model, &contents.tensors[i], error))
            return false;
    return true;
}
