/* --to mlx: affine codes for mlx-lm.
 *
 * Qwen3.5's norms and convolutions stay as Hugging Face has them, since mlx-lm changes both as it
 * loads a model whose convolutions have that shape. */
#include "convert/export/mlx.h"

#include <stdio.h>
#include <string.h>

#include "convert/export/codes.h"
#include "convert/export/hf.h"
#include "convert/export/shards.h"
#include "formats/names.h"
#include "formats/packed/mlx.h"
#include "quant/codec.h"
#include "runtime/model.h"

enum { MAX_OFFSET_BITS = 6 };

static bool pack_affine(const rq_item *item, const rq_band *band, size_t row, const uint8_t *codes,
                        uint8_t *const shares[RQ_MAX_PARTS]) {
    const rq_dtype dtype = item->pieces[1].entry.dtype;
    rq_pack_row(codes, band->cols, item->levels, shares[0]);
    for (size_t i = 0; i < band->cols / item->group; i++) {
        const rq_grid grid = rq_grid_at(band, row, i * item->group, item->levels);
        if (!rq_put_scale(shares[1], dtype, i, grid.scale) ||
            !rq_put_scale(shares[2], dtype, i, grid.lowest))
            return false;
    }
    return true;
}

static rq_shape with_cols(rq_shape shape, size_t cols) {
    shape.dims[shape.rank - 1] = cols;
    return shape;
}

static char *module_of(const rq_item *item, rq_arena *arena, rq_error *error) {
    const char *name = item->tensor.name;
    return rq_arena_printf(arena, error, "%.*s", (int)(strlen(name) - strlen(".weight")), name);
}

static bool add_codes(rq_export_plan *plan, rq_item *item, rq_error *error) {
    const rq_shape shape = item->tensor.shape;
    const size_t cols = rq_tensor_cols(&item->tensor);
    const rq_carrier carrier =
        rq_carrier_for(item->tensor.encoding, cols, RQ_MAX_GROUP, MAX_OFFSET_BITS);
    const unsigned bits = carrier.bits > MAX_OFFSET_BITS ? 8 : (unsigned)rq_max(carrier.bits, 2);
    const unsigned group = item->group = carrier.group;
    item->encoding = carrier.encoding;
    item->pack = pack_affine;
    item->levels = 1U << bits;
    char form[32];
    snprintf(form, sizeof form, "mlx:%u:g%u", bits, group);
    const char *module = module_of(item, plan->arena, error);
    const rq_shape words = with_cols(shape, cols * bits / 32),
                   grids = with_cols(shape, cols / group);
    const rq_dtype dtype =
        rq_encoding_equal(plan->floats, rq_plain_encoding(RQ_F32)) ? RQ_F32 : RQ_F16;
    return module && rq_add_piece(plan, item, module, ".weight", RQ_U32, words, error) &&
           rq_add_piece(plan, item, module, ".scales", dtype, grids, error) &&
           rq_add_piece(plan, item, module, ".biases", dtype, grids, error) &&
           rq_export_add_item(plan, item, form, error);
}

/* Codes belong to linear layers, embeddings and stacks of routed experts. In a family that we do
 * not run, mlx-lm may have routers as none of these. */
static bool add_tensor(rq_export_plan *plan, rq_item *item, bool runs, rq_error *error) {
    const rq_tensor *source = item->outcome->source;
    const rq_role role = rq_role_of(source);
    const bool is_module = item->tensor.shape.rank == 2
                               ? role != RQ_OTHER && (runs || role != RQ_DELICATE)
                               : strstr(item->tensor.name, RQ_MLX_EXPERTS) != NULL;
    if (rq_tensor_is_quantized(source) && is_module && !source->stored.transposed &&
        rq_ends_with(item->tensor.name, ".weight") && rq_takes_codes(source))
        return add_codes(plan, item, error);
    item->is_fallback = rq_tensor_is_quantized(source);
    return rq_export_add_floats(plan, item, RQ_F32, error);
}

static bool add_as(rq_export_plan *plan, const rq_tensor *tensor, const char *name,
                   rq_nesting nesting, rq_error *error) {
    rq_item item = rq_item_of(plan, tensor);
    if (item.outcome->form)
        return true;
    if (rq_is_routed_stack(tensor)) {
        const char *experts = strstr(name, RQ_EXPERTS);
        name = rq_arena_printf(plan->arena, error, "%.*s.mlp" RQ_MLX_EXPERTS "%s",
                               (int)(experts - name), name, experts + strlen(RQ_EXPERTS));
    }
    return name && (item.tensor.name = rq_stored_name(plan->arena, name, nesting, error)) &&
           add_tensor(plan, &item, true, error);
}

/* mlx-lm refuses tensors that it has no use for, so these are only the ones that run. */
static bool add_model(rq_export_plan *plan, const rq_model *model, rq_nesting nesting,
                      rq_error *error) {
    bool ok = rq_refuse_classifier(plan, error) && rq_skip_implied(plan, error);
    for (size_t i = 0; ok && i < model->weights.slot_count; i++) {
        const rq_slot *slot = &model->weights.slots[i];
        const bool embeds = slot->matrix == &model->weights.embedding.tokens;
        ok = add_as(plan, slot->tensor, embeds ? RQ_EMBEDDING_NAME : slot->tensor->name, nesting,
                    error);
    }
    return ok;
}

/* For another family, mlx-lm itself rearranges what transformers stores. */
static bool add_stored(rq_export_plan *plan, rq_item *item, void *context, rq_error *error) {
    (void)context;
    return add_tensor(plan, item, false, error);
}

/* mlx-lm stacks a layer's experts as it loads them. */
static bool check_experts(const rq_checkpoint *source, rq_error *error) {
    const rq_tensor *last = NULL;
    for (const rq_tensor *tensor = source->tensors; tensor < source->tensors + source->tensor_count;
         tensor++) {
        if (tensor->shape.rank != 2 || rq_role_of(tensor) != RQ_EXPERT)
            continue;
        if (last && rq_layer_of(last->name, true) == rq_layer_of(tensor->name, true) &&
            strcmp(rq_tensor_label(last).text, rq_tensor_label(tensor).text) != 0)
            return rq_fail(
                error,
                "%s: mlx-lm needs one encoding for a layer's experts, and %s has another; "
                "convert with a rule such as --rule '*.experts.*=int4'",
                source->path, tensor->name);
        last = tensor;
    }
    return true;
}

static void add_scheme(rq_json_builder *json, cJSON *parent, const rq_item *item) {
    rq_json_add_uint(json, parent, "group_size", item->group);
    rq_json_add_uint(json, parent, "bits", (unsigned)__builtin_ctz(item->levels));
    rq_json_add_string(json, parent, "mode", "affine");
}

/* The commonest bits and group are the default, and each other module has its own. */
static bool describe(rq_json_builder *json, const rq_export_plan *plan, const char *key,
                     rq_error *error) {
    size_t counts[9][RQ_MAX_GROUP / 32 + 1] = {0}, most = 0;
    const rq_item *usual = NULL, *end = plan->items + plan->item_count;
    for (const rq_item *item = plan->items; item < end; item++)
        if (item->pack && ++counts[__builtin_ctz(item->levels)][item->group / 32] > most) {
            most++;
            usual = item;
        }
    if (!usual)
        return true;
    cJSON *settings = rq_json_add_object(json, json->root, key);
    add_scheme(json, settings, usual);
    for (const rq_item *item = plan->items; item < end; item++) {
        if (!item->pack || (item->levels == usual->levels && item->group == usual->group))
            continue;
        const char *module = module_of(item, plan->arena, error);
        if (!module)
            return false;
        add_scheme(json, rq_json_add_object(json, settings, module), item);
    }
    return true;
}

static bool lay_out_as_run(rq_export_plan *plan, rq_config_edit *edit, const rq_mlx_family *family,
                           rq_error *error) {
    rq_model *model = rq_model_open(plan->source, 0, error);
    if (!model)
        return rq_fail_in(error, "--to mlx takes this family only as requant runs it");
    const rq_nesting nesting = family->needs_wrapper ? RQ_NESTED_OUTSIDE : RQ_NOT_NESTED;
    const bool ok = rq_mlx_add_settings(edit, plan, family, &model->architecture, error) &&
                    add_model(plan, model, nesting, error);
    rq_model_close(model);
    return ok;
}

static bool lay_out(rq_export_plan *plan, rq_config_edit *edit, rq_error *error) {
    const rq_checkpoint *source = plan->source;
    const rq_mlx_family family = rq_traits_of(source->config).mlx;
    if (family.export_as == RQ_MLX_AS_RUN)
        return lay_out_as_run(plan, edit, &family, error);

    /* Without a type these are bare tensors, which no engine takes for a model. */
    const char *type = rq_json_string(source->config, "model_type");
    if (type && family.export_as == RQ_MLX_REFUSED)
        return rq_fail(error,
                       "%s: we cannot write a %s that mlx-lm is known to run; use --to hf, and "
                       "then mlx_lm.convert",
                       source->path, type);
    if (type && !rq_mlx_adapt_settings(edit, plan, &family, error))
        return false;
    return check_experts(source, error) &&
           rq_export_add_stored(plan, false, add_stored, NULL, error);
}

bool rq_lay_out_mlx(rq_export_plan *plan, rq_error *error) {
    rq_config_edit edit;
    const bool ok = rq_config_begin(&edit, plan, rq_model_dtype(plan), error) &&
                    lay_out(plan, &edit, error) &&
                    describe(&edit.json, plan, "quantization", error) &&
                    describe(&edit.json, plan, "quantization_config", error) &&
                    rq_export_add_shards(plan, "mlx", error);
    return rq_export_add_config(plan, &edit, ok, error);
}
