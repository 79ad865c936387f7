/* --to mlx: affine codes for mlx-lm.
 *
 * Qwen3.5's norms and convolutions stay as Hugging Face has them, since mlx-lm changes both as it
 * loads a model whose convolutions have that shape. */
#include "convert/export/mlx.h"

#include <stdio.h>
#include <string.h>

#include "convert/export/codes.h"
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

static bool ship_codes(rq_shipment *shipment, rq_item *item, rq_error *error) {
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
    const char *module = module_of(item, shipment->arena, error);
    const rq_shape words = with_cols(shape, cols * bits / 32),
                   grids = with_cols(shape, cols / group);
    const rq_dtype dtype = rq_scale_dtype(shipment->floats);
    return module && rq_add_piece(shipment, item, module, ".weight", RQ_U32, words, error) &&
           rq_add_piece(shipment, item, module, ".scales", dtype, grids, error) &&
           rq_add_piece(shipment, item, module, ".biases", dtype, grids, error) &&
           rq_ship_item(shipment, item, form, error);
}

static bool ship(rq_shipment *shipment, const rq_tensor *tensor, const char *name,
                 rq_nesting nesting, rq_error *error) {
    rq_item item = rq_item_of(shipment, tensor);
    if (item.outcome->form)
        return true;
    if (rq_is_routed_stack(tensor)) {
        const char *experts = strstr(name, RQ_EXPERTS);
        name = rq_arena_printf(shipment->arena, error, "%.*s.mlp" RQ_MLX_EXPERTS "%s",
                               (int)(experts - name), name, experts + strlen(RQ_EXPERTS));
    }
    if (!name || !(item.tensor.name = rq_stored_name(shipment->arena, name, nesting, error)))
        return false;
    if (rq_tensor_is_quantized(tensor) && rq_role_of(tensor) != RQ_OTHER &&
        rq_ends_with(name, ".weight") && rq_takes_codes(tensor))
        return ship_codes(shipment, &item, error);
    item.is_fallback = rq_tensor_is_quantized(tensor);
    return rq_ship_floats(shipment, &item, RQ_F32, error);
}

/* mlx-lm refuses tensors that it has no use for. Only of a model that runs do we know which. */
static bool ship_tensors(rq_shipment *shipment, const rq_model *model, rq_error *error) {
    const rq_checkpoint *source = shipment->source;
    const bool nested = model ? model->architecture.gated_attention
                              : rq_json_get(source->config, "text_config") != NULL;
    const rq_nesting nesting = nested ? RQ_NESTED_OUTSIDE : RQ_NOT_NESTED;
    bool ok = rq_refuse_gguf_names(shipment, error) && rq_skip_implied(shipment, error);
    for (size_t i = 0; ok && !model && i < source->tensor_count; i++)
        ok = ship(shipment, &source->tensors[i], source->tensors[i].name, nesting, error);
    for (size_t i = 0; ok && model && i < model->weights.slot_count; i++) {
        const rq_slot *slot = &model->weights.slots[i];
        const bool embeds = slot->matrix == &model->weights.embedding;
        ok = ship(shipment, slot->tensor, embeds ? RQ_EMBEDDING_NAME : slot->tensor->name, nesting,
                  error);
    }
    return ok;
}

static void add_scheme(rq_json_builder *json, cJSON *parent, const rq_item *item) {
    rq_json_add_uint(json, parent, "group_size", item->group);
    rq_json_add_uint(json, parent, "bits", (unsigned)__builtin_ctz(item->levels));
    rq_json_add_string(json, parent, "mode", "affine");
}

/* The commonest bits and group are the default, and each other module has its own. */
static bool describe(rq_json_builder *json, const rq_shipment *shipment, const char *key,
                     rq_error *error) {
    size_t counts[9][RQ_MAX_GROUP / 32 + 1] = {0}, most = 0;
    const rq_item *usual = NULL, *end = shipment->items + shipment->item_count;
    for (const rq_item *item = shipment->items; item < end; item++)
        if (item->pack && ++counts[__builtin_ctz(item->levels)][item->group / 32] > most) {
            most++;
            usual = item;
        }
    if (!usual)
        return true;
    cJSON *settings = rq_json_add_object(json, json->root, key);
    add_scheme(json, settings, usual);
    for (const rq_item *item = shipment->items; item < end; item++) {
        if (!item->pack || (item->levels == usual->levels && item->group == usual->group))
            continue;
        const char *module = module_of(item, shipment->arena, error);
        if (!module)
            return false;
        add_scheme(json, rq_json_add_object(json, settings, module), item);
    }
    return true;
}

bool rq_ship_mlx(rq_shipment *shipment, rq_error *error) {
    rq_model *model = rq_model_open(shipment->source, 0, error);
    if (!model)
        rq_warn(shipment->observer, "the names and the config are not checked for mlx-lm: %s",
                error->message);
    rq_config_edit edit;
    const bool ok = rq_config_begin(&edit, shipment, rq_model_dtype(shipment), error) &&
                    (!model || rq_mlx_add_settings(&edit, shipment, &model->architecture, error)) &&
                    ship_tensors(shipment, model, error) &&
                    describe(&edit.json, shipment, "quantization", error) &&
                    describe(&edit.json, shipment, "quantization_config", error) &&
                    rq_ship_shards(shipment, "mlx", error);
    rq_model_close(model);
    return rq_ship_config(shipment, &edit, ok, error);
}
