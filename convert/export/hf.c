/* --to hf: floats in safetensors. */
#include "convert/export/hf.h"

#include <string.h>

#include "convert/export/config.h"
#include "convert/export/shards.h"
#include "formats/config.h"
#include "formats/names.h"

/* The other towers' names tell where a multimodal model keeps its language model. */
static rq_nesting nesting_of(const rq_checkpoint *source) {
    static const char *const beside[] = {"vision_tower.*", "vision_model.*", "audio_tower.*",
                                         "multi_modal_projector.*", NULL};
    if (!rq_json_get(source->config, "text_config"))
        return RQ_NOT_NESTED;
    for (size_t i = 0; i < source->tensor_count; i++)
        if (rq_matches_any(source->tensors[i].name, beside))
            return RQ_NESTED_OUTSIDE;
    return RQ_NESTED_INSIDE;
}

/* transformers has gpt-oss's fused experts transposed, and Mixtral's under other names. It would
 * draw the missing weights at random. */
static bool refuse_foreign_experts(const rq_checkpoint *source, rq_error *error) {
    const char *architecture = rq_config_architecture(source->config);
    const bool mixtral = architecture && strcmp(architecture, "mixtral") == 0;
    for (size_t i = 0; i < source->tensor_count; i++) {
        const rq_tensor *tensor = &source->tensors[i];
        if (rq_ends_with(tensor->name, RQ_EXPERTS "gate_up_proj.weight") ||
            (mixtral && rq_is_routed_stack(tensor)))
            return rq_fail(
                error, "%s: %s: we cannot give these experts the layout that transformers expects",
                source->path, tensor->name);
    }
    return true;
}

static bool ship_experts(rq_shipment *shipment, const rq_item *stack, rq_hf_shipper *ship,
                         void *context, rq_error *error) {
    const char *name = stack->tensor.name, *rest = strstr(name, RQ_EXPERTS) + strlen(RQ_EXPERTS);
    for (size_t i = 0; i < stack->tensor.shape.dims[0]; i++) {
        rq_item item = {rq_tensor_matrix(&stack->tensor, i), .outcome = stack->outcome};
        item.tensor.name = rq_arena_printf(shipment->arena, error, "%.*s%zu.%s", (int)(rest - name),
                                           name, i, rest);
        if (!item.tensor.name || !ship(shipment, &item, context, error))
            return false;
    }
    return true;
}

bool rq_ship_hf_tensors(rq_shipment *shipment, rq_hf_shipper *ship, void *context,
                        rq_error *error) {
    const rq_checkpoint *source = shipment->source;
    const rq_nesting nesting = nesting_of(source);
    bool ok = rq_refuse_gguf_names(shipment, error) && refuse_foreign_experts(source, error) &&
              rq_skip_implied(shipment, error);
    for (size_t i = 0; ok && i < source->tensor_count; i++) {
        const rq_tensor *tensor = &source->tensors[i];
        rq_item item = rq_item_of(shipment, tensor);
        if (!item.outcome->form)
            ok = (item.tensor.name =
                      rq_stored_name(shipment->arena, tensor->name, nesting, error)) &&
                 (rq_is_routed_stack(tensor) ? ship_experts(shipment, &item, ship, context, error)
                                             : ship(shipment, &item, context, error));
    }
    return ok;
}

static bool ship_floats(rq_shipment *shipment, rq_item *item, void *dtype, rq_error *error) {
    return rq_ship_floats(shipment, item, *(const rq_dtype *)dtype, error);
}

bool rq_ship_hf(rq_shipment *shipment, rq_error *error) {
    rq_dtype dtype = rq_model_dtype(shipment);
    rq_config_edit edit;
    const bool ok = rq_config_begin(&edit, shipment, dtype, error) &&
                    rq_ship_hf_tensors(shipment, ship_floats, &dtype, error) &&
                    rq_ship_shards(shipment, "pt", error);
    return rq_ship_config(shipment, &edit, ok, error);
}
