/* --to mlx: affine codes and MXFP4 for mlx-lm.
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
#include "quant/grid/offset.h"
#include "runtime/model.h"

/* The pieces, in their order. */
enum { CODES, SCALES, BIASES };

/* Our own grids, which are most, without a call for each. */
static bool pack_pairs(const uint16_t *pairs, size_t count, rq_dtype dtype,
                       uint8_t *const *shares) {
    bool fits = true;
    for (size_t i = 0; i < count; i++) {
        fits &= rq_put_scale(shares[SCALES], dtype, i, rq_f16_to_float(pairs[2 * i]));
        fits &= rq_put_scale(shares[BIASES], dtype, i, rq_f16_to_float(pairs[2 * i + 1]));
    }
    return fits;
}

static bool pack_grids(const rq_item *item, const rq_band *band, size_t row, const uint8_t *codes,
                       uint8_t *const *shares) {
    const rq_dtype dtype = item->pieces[SCALES].entry.dtype;
    (void)codes;
    if (item->encoding.codec->grid == rq_offset_grid && item->group == item->encoding.option)
        return pack_pairs(rq_offset_grids(band, row), band->cols / item->group, dtype, shares);
    for (size_t i = 0; i < band->cols / item->group; i++) {
        const rq_grid grid = rq_grid_at(band, row, i * item->group, item->levels);
        if (!rq_put_scale(shares[SCALES], dtype, i, grid.scale) ||
            !rq_put_scale(shares[BIASES], dtype, i, grid.lowest))
            return false;
    }
    return true;
}

static void unpack_grids(const rq_item *item, const rq_band *band, size_t row,
                         uint8_t *const *shares) {
    const rq_dtype dtype = item->pieces[SCALES].entry.dtype;
    for (size_t i = 0; i < band->cols / item->group; i++) {
        const rq_grid grid = {rq_get_scale(shares[SCALES], dtype, i),
                              rq_get_scale(shares[BIASES], dtype, i)};
        band->encoding.codec->set_grid(band, row, i * item->group, grid);
    }
}

static rq_shape with_cols(rq_shape shape, size_t cols) {
    shape.dims[shape.rank - 1] = cols;
    return shape;
}

static char *module_of(const rq_item *item, rq_arena *arena, rq_error *error) {
    const char *name = item->tensor.name;
    return rq_arena_printf(arena, error, "%.*s", (int)(strlen(name) - strlen(".weight")), name);
}

/* A product of bf16 and f16 is f32 in MLX, so the scales take the model's type where they fit it.
 */
static rq_dtype scale_dtype(const rq_export_plan *plan, rq_encoding encoding, rq_dtype model) {
    if (rq_encoding_equal(plan->floats, rq_plain_encoding(RQ_F32)))
        return RQ_F32;
    return model == RQ_BF16 && (plan->encodings || encoding.codec->spared_digits == RQ_BF16_SPARES)
               ? RQ_BF16
               : RQ_F16;
}

/* Our own integers go as they are. */
static rq_carrier carrier_for(rq_encoding encoding, size_t cols) {
    if (rq_has_grouped_integers(encoding) && cols % encoding.option == 0)
        return (rq_carrier){encoding, encoding.option, .bits = rq_lattice_of(encoding).bits};
    return rq_carrier_for(encoding, cols, RQ_MAX_GROUP, 8);
}

static bool add_codes(rq_export_plan *plan, rq_item *item, rq_dtype model, rq_error *error) {
    const rq_shape shape = item->tensor.shape;
    const size_t cols = rq_tensor_cols(&item->tensor);
    const rq_encoding own = rq_export_encoding(plan, item->outcome->source);
    const bool is_affine = own.codec != &rq_mxfp4;
    const rq_carrier carrier =
        is_affine ? carrier_for(own, cols) : (rq_carrier){own, own.codec->block, .bits = 4};
    const unsigned bits = carrier.bits == 7 ? 8 : (unsigned)rq_max(carrier.bits, 2);
    item->encoding = carrier.encoding;
    item->group = carrier.group;
    item->levels = 1U << bits;
    const char *module = module_of(item, plan->arena, error);
    const rq_shape grids = with_cols(shape, cols / item->group);
    if (!module || !rq_add_piece(plan, item, module, ".weight", RQ_U32,
                                 with_cols(shape, cols * bits / 32), error))
        return false;
    if (!is_affine)
        return rq_add_piece(plan, item, module, ".scales", RQ_U8, grids, error) &&
               rq_export_add_item(plan, item, NULL, error);

    item->has_stream = true;
    item->pack = pack_grids;
    item->unpack = unpack_grids;
    char form[32];
    snprintf(form, sizeof form, "mlx:%u:g%u", bits, item->group);
    const rq_dtype dtype = scale_dtype(plan, item->encoding, model);
    return rq_add_piece(plan, item, module, ".scales", dtype, grids, error) &&
           rq_add_piece(plan, item, module, ".biases", dtype, grids, error) &&
           rq_export_add_item(plan, item, form, error);
}

struct job {
    rq_dtype dtype; /* the model's */
    bool runs;      /* we run its family */
};

/* Codes belong to linear layers, embeddings and stacks of routed experts. In a family that we do
 * not run, mlx-lm may have routers as none of these. */
static bool add_tensor(rq_export_plan *plan, rq_item *item, void *context, rq_error *error) {
    const struct job *job = context;
    const rq_tensor *source = item->outcome->source;
    const rq_role role = rq_role_of(source);
    const bool is_module = item->tensor.shape.rank == 2
                               ? role != RQ_OTHER && (job->runs || role != RQ_DELICATE)
                               : strstr(item->tensor.name, RQ_MLX_EXPERTS) != NULL;
    item->may_quantize =
        is_module && !source->stored.transposed && rq_ends_with(item->tensor.name, ".weight");
    if (item->may_quantize && rq_export_has_codes(plan, source) &&
        rq_takes_codes(rq_export_encoding(plan, source), rq_tensor_cols(source)))
        return add_codes(plan, item, job->dtype, error);
    item->is_fallback = rq_tensor_is_quantized(source);
    return rq_export_add_floats(plan, item, RQ_F32, error);
}

static bool add_as(rq_export_plan *plan, const rq_tensor *tensor, const char *name,
                   rq_nesting nesting, struct job *job, rq_error *error) {
    rq_item item = rq_item_of(plan, tensor);
    if (item.outcome->form)
        return true;
    if (rq_is_routed_stack(tensor)) {
        const char *experts = strstr(name, RQ_EXPERTS);
        name = rq_arena_printf(plan->arena, error, "%.*s.mlp" RQ_MLX_EXPERTS "%s",
                               (int)(experts - name), name, experts + strlen(RQ_EXPERTS));
    }
    return name && (item.tensor.name = rq_stored_name(plan->arena, name, nesting, error)) &&
           add_tensor(plan, &item, job, error);
}

/* mlx-lm refuses tensors that it has no use for, so these are only the ones that run. */
static bool add_model(rq_export_plan *plan, const rq_model *model, rq_nesting nesting,
                      rq_error *error) {
    struct job job = {rq_model_dtype(plan), .runs = true};
    bool ok = rq_refuse_classifier(plan, error) && rq_skip_implied(plan, error);
    for (size_t i = 0; ok && i < model->weights.slot_count; i++) {
        const rq_slot *slot = &model->weights.slots[i];
        const bool embeds = slot->matrix == &model->weights.embedding.tokens;
        ok = add_as(plan, slot->tensor, embeds ? RQ_EMBEDDING_NAME : slot->tensor->name, nesting,
                    &job, error);
    }
    return ok;
}

static void add_scheme(rq_json_builder *json, cJSON *parent, const rq_item *item) {
    rq_json_add_uint(json, parent, "group_size", item->group);
    rq_json_add_uint(json, parent, "bits", (unsigned)__builtin_ctz(item->levels));
    rq_json_add_string(json, parent, "mode", item->pack ? "affine" : "mxfp4");
}

enum { GROUPS = RQ_MAX_GROUP / RQ_MIN_GROUP + 1, SCHEMES = 9 * GROUPS };

static size_t scheme_number(const rq_item *item) {
    return item->pack ? (size_t)__builtin_ctz(item->levels) * GROUPS + item->group / RQ_MIN_GROUP
                      : 0;
}

/* The commonest bits and group are the default, and each other module has its own. */
static bool describe(rq_json_builder *json, const rq_export_plan *plan, const char *key,
                     rq_error *error) {
    size_t counts[SCHEMES] = {0}, most = 0;
    const rq_item *usual = NULL, *end = plan->items + plan->item_count;
    for (const rq_item *item = plan->items; item < end; item++)
        if (item->levels && ++counts[scheme_number(item)] > most) {
            most++;
            usual = item;
        }
    if (!usual)
        return true;
    cJSON *settings = rq_json_add_object(json, json->root, key);
    add_scheme(json, settings, usual);
    for (const rq_item *item = plan->items; item < end; item++) {
        if (!item->levels || scheme_number(item) == scheme_number(usual))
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
        return rq_fail(
            error,
            "%s: we cannot write a %s that mlx-lm is known to run; use requant-export --to hf, and "
            "then mlx_lm.convert",
            source->path, type);
    if (type && !rq_mlx_adapt_settings(edit, plan, &family, error))
        return false;
    /* For such a family, mlx-lm itself rearranges what transformers stores. */
    return rq_export_add_stored(plan, false, add_tensor,
                                &(struct job){.dtype = rq_model_dtype(plan)}, error);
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
