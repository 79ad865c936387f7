/* --to hf: floats in safetensors. */
#include "convert/export/hf.h"

#include <string.h>

#include "convert/export/config.h"
#include "convert/export/foreign.h"
#include "convert/export/shards.h"
#include "formats/names.h"
#include "formats/view.h"

struct job {
    rq_shipment *shipment;
    rq_hf_shipper *ship;
    void *context;
    bool single_experts; /* routed stacks go expert by expert, however they were stored */
    rq_transposer *transposer;
};

static const char *expert_name(const rq_tensor *stack, size_t number, rq_arena *arena,
                               rq_error *error) {
    const char *name = stack->stored.name;
    if (stack->stored.share == RQ_BY_EXPERT) {
        const char *star = strrchr(name, '*');
        return rq_arena_printf(arena, error, "%.*s%zu%s", (int)(star - name), name, number,
                               star + 1);
    }
    const char *experts = strstr(name, RQ_EXPERTS);
    return rq_arena_printf(arena, error, "%.*s" RQ_EXPERTS "%zu.%s", (int)(experts - name), name,
                           number, strstr(stack->name, RQ_EXPERTS) + strlen(RQ_EXPERTS));
}

static bool ship_experts(const struct job *job, const rq_item *stack, rq_error *error) {
    for (size_t i = 0; i < stack->tensor.shape.dims[0]; i++) {
        rq_item item = {rq_tensor_matrix(&stack->tensor, i), .outcome = stack->outcome};
        item.tensor.name = expert_name(&stack->tensor, i, job->shipment->arena, error);
        if (!item.tensor.name || !job->ship(job->shipment, &item, job->context, error))
            return false;
    }
    return true;
}

/* The gates come first among the tensors, so their item takes the other half with it. */
static bool join_halves(const rq_shipment *shipment, rq_item *item, rq_error *error) {
    const rq_tensor *gate = &item->tensor;
    const rq_tensor *up =
        rq_checkpoint_sibling(shipment->source, gate, "gate_proj.weight", "up_proj.weight");
    if (!up || up->stored.share != RQ_UP_HALF || !rq_shape_equal(&gate->shape, &up->shape))
        return rq_fail(error, "%s: %s is half of %s, and the other half is missing",
                       shipment->source->path, gate->name, gate->stored.name);
    item->partner = rq_item_of(shipment, up).outcome;
    return rq_view_joined(&item->tensor, up, shipment->arena, error);
}

static bool ship_as_stored(struct job *job, const rq_tensor *tensor, rq_error *error) {
    const rq_stored *stored = &tensor->stored;
    rq_item item = rq_item_of(job->shipment, tensor);
    if (item.outcome->form)
        return true;
    if (stored->share == RQ_BY_EXPERT ||
        (job->single_experts && !stored->transposed && rq_is_routed_stack(tensor) &&
         strstr(stored->name, RQ_EXPERTS)))
        return ship_experts(job, &item, error);
    if (stored->share != RQ_WHOLE && !join_halves(job->shipment, &item, error))
        return false;
    if (stored->transposed &&
        !rq_view_transposed(&item.tensor, &job->transposer, job->shipment->arena, error))
        return false;
    item.tensor.name = stored->name;
    return job->ship(job->shipment, &item, job->context, error);
}

bool rq_ship_stored(rq_shipment *shipment, bool single_experts, rq_hf_shipper *ship, void *context,
                    rq_error *error) {
    const rq_checkpoint *source = shipment->source;
    struct job job = {shipment, ship, context, .single_experts = single_experts};
    bool ok = rq_refuse_gguf_names(shipment, error) && rq_skip_implied(shipment, error);
    for (size_t i = 0; ok && i < source->tensor_count; i++)
        ok = ship_as_stored(&job, &source->tensors[i], error);
    return ok;
}

static bool ship_floats(rq_shipment *shipment, rq_item *item, void *dtype, rq_error *error) {
    return rq_ship_floats(shipment, item, *(const rq_dtype *)dtype, error);
}

bool rq_ship_hf(rq_shipment *shipment, rq_error *error) {
    if (!rq_refuse_foreign_layouts(shipment->source, error))
        return false;
    rq_dtype dtype = rq_model_dtype(shipment);
    rq_config_edit edit;
    const bool ok = rq_config_begin(&edit, shipment, dtype, error) &&
                    rq_ship_stored(shipment, false, ship_floats, &dtype, error) &&
                    rq_ship_shards(shipment, "pt", error);
    return rq_ship_config(shipment, &edit, ok, error);
}
