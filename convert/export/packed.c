/* --to packed: the packed unary directory, with a raw file for each part. */
#include <string.h>

#include "convert/export/config.h"
#include "formats/directory/manifest.h"
#include "formats/names.h"
#include "formats/unary/directory.h"

static bool is_projection(const rq_tensor *tensor) {
    static const char *const projections[] = {
        RQ_LAYER_PREFIX "*.self_attn.[qkvo]_proj.weight", RQ_LAYER_PREFIX "*.mlp.gate_proj.weight",
        RQ_LAYER_PREFIX "*.mlp.up_proj.weight", RQ_LAYER_PREFIX "*.mlp.down_proj.weight", NULL};
    return rq_matches_any(tensor->name, projections);
}

static bool stays_unary(const rq_tensor *tensor) {
    return tensor->encoding.codec == &rq_unary && rq_role_of(tensor) == RQ_LINEAR;
}

/* NULL where the layout holds the tensor. */
static const char *obstacle(const rq_export_plan *plan, const rq_tensor *tensor) {
    if (!rq_is_plain_name(tensor->name))
        return "its name cannot name a file";
    if (rq_role_of(tensor) == RQ_EXPERT)
        return "the layout has no experts";
    if (is_projection(tensor) && !stays_unary(tensor))
        return "projections must be unary, so convert with --preset unary first";
    return rq_floats_for(plan, tensor, RQ_F16).option == RQ_F16
               ? NULL
               : "all but the projections must be f16";
}

static bool refuse_misfits(const rq_export_plan *plan, rq_error *error) {
    const rq_checkpoint *source = plan->source;
    const rq_tensor *first = NULL;
    size_t count = 0;
    for (size_t i = 0; i < source->tensor_count; i++)
        if (obstacle(plan, &source->tensors[i]) && !count++)
            first = &source->tensors[i];
    return !first || rq_fail(error,
                             "%s: a packed directory cannot hold %zu of its tensors, such as "
                             "%s (%s): %s",
                             source->path, count, first->name, rq_tensor_label(first).text,
                             obstacle(plan, first));
}

static bool add_tensor(rq_export_plan *plan, const rq_tensor *tensor, const char *name,
                       rq_json_builder *manifest, rq_error *error) {
    rq_item item = rq_item_of(plan, tensor);
    const bool packed = stays_unary(tensor);
    item.tensor.name = name;
    if (!rq_store_as(plan, &item, packed ? tensor->encoding : plan->floats, error))
        return false;
    for (int part = 0; part < item.piece_count; part++) {
        rq_piece *piece = &item.pieces[part];
        piece->file = plan->file_count;
        piece->entry.name = rq_unary_file_name(plan->arena, name, item.encoding, part, error);
        rq_export_file *file =
            piece->entry.name ? rq_export_add_file(plan, piece->entry.name, NULL, 0, error) : NULL;
        if (!file)
            return false;
        file->bytes = piece->entry.bytes;
    }
    cJSON *list = cJSON_GetObjectItemCaseSensitive(manifest->root, packed ? "packed" : "fp16");
    cJSON *dims = rq_json_add_array(manifest, list, name);
    for (int axis = 0; axis < tensor->shape.rank; axis++)
        rq_json_add_uint(manifest, dims, NULL, tensor->shape.dims[axis]);
    return rq_export_add_item(plan, &item, NULL, error);
}

static bool add_tensors(rq_export_plan *plan, rq_json_builder *manifest, rq_error *error) {
    const rq_checkpoint *source = plan->source;
    bool ok = rq_skip_implied(plan, error);
    for (size_t i = 0; ok && i < source->tensor_count; i++)
        if (!plan->outcomes[i].form)
            ok = add_tensor(plan, &source->tensors[i], source->tensors[i].name, manifest, error);
    /* The layout has both, even when they are tied. */
    static const char *const ends[] = {RQ_EMBEDDING_NAME, RQ_HEAD_NAME};
    for (size_t i = 0; ok && i < RQ_COUNT(ends); i++) {
        const rq_tensor *tensor = rq_checkpoint_find_tied(source, ends[i]);
        if (tensor && !rq_json_get(rq_json_get(manifest->root, "fp16"), ends[i]))
            ok = add_tensor(plan, tensor, ends[i], manifest, error);
    }
    return ok && rq_check_names(plan, error);
}

bool rq_lay_out_packed(rq_export_plan *plan, rq_error *error) {
    if (!refuse_misfits(plan, error))
        return false;
    rq_json_builder manifest = rq_json_begin();
    rq_json_add_object(&manifest, manifest.root, "fp16");
    rq_json_add_object(&manifest, manifest.root, "packed");
    const bool listed = add_tensors(plan, &manifest, error);
    if (!rq_export_add_json(plan, RQ_MANIFEST_NAME, &manifest, error) || !listed)
        return false;
    rq_config_edit edit;
    return rq_export_add_config(plan, &edit, rq_config_begin(&edit, plan, RQ_F16, error), error);
}
