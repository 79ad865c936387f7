/* --to hf: floats in safetensors. */
#include "convert/export/hf.h"

#include <string.h>

#include "convert/export/config.h"
#include "convert/export/foreign.h"
#include "convert/export/shards.h"
#include "formats/names.h"
#include "formats/view.h"

struct job {
    rq_export_plan *plan;
    rq_item_adder *add_tensor;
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

static bool add_experts(const struct job *job, const rq_item *stack, rq_error *error) {
    /* Such a stack's bands would not keep to its matrices. */
    if (job->plan->encodings &&
        (rq_tensor_rows(&stack->tensor) < 2 || rq_tensor_cols(&stack->tensor) > RQ_MAX_COLS))
        return rq_fail(error, "%s: %s (%s) is no stack of experts that an engine runs",
                       rq_tensor_path(&stack->tensor), stack->tensor.name,
                       rq_shape_label(&stack->tensor.shape).text);
    for (size_t i = 0; i < stack->tensor.shape.dims[0]; i++) {
        rq_item item = {rq_tensor_matrix(&stack->tensor, i), .outcome = stack->outcome,
                        .is_one_expert = true};
        item.tensor.name = expert_name(&stack->tensor, i, job->plan->arena, error);
        if (!item.tensor.name || !job->add_tensor(job->plan, &item, job->context, error))
            return false;
    }
    return true;
}

/* The gates come first among the tensors, so their item takes the other half with it. */
static bool join_halves(const rq_export_plan *plan, rq_item *item, rq_error *error) {
    const rq_tensor *gate = &item->tensor;
    const rq_tensor *up =
        rq_checkpoint_sibling(plan->source, gate, "gate_proj.weight", "up_proj.weight");
    if (!up || up->stored.share != RQ_UP_HALF || !rq_shape_equal(&gate->shape, &up->shape))
        return rq_fail(error, "%s: %s is half of %s, and the other half is missing",
                       plan->source->path, gate->name, gate->stored.name);
    item->partner = rq_item_of(plan, up).outcome;
    return rq_view_joined(&item->tensor, up, plan->arena, error);
}

static bool add_as_stored(struct job *job, const rq_tensor *tensor, rq_error *error) {
    const rq_stored *stored = &tensor->stored;
    rq_item item = rq_item_of(job->plan, tensor);
    if (item.outcome->form)
        return true;
    if (stored->share == RQ_BY_EXPERT ||
        (job->single_experts && !stored->transposed && rq_is_routed_stack(tensor) &&
         strstr(stored->name, RQ_EXPERTS)))
        return add_experts(job, &item, error);
    if (stored->share != RQ_WHOLE && !join_halves(job->plan, &item, error))
        return false;
    if (stored->transposed &&
        !rq_view_transposed(&item.tensor, &job->transposer, job->plan->arena, error))
        return false;
    item.tensor.name = stored->name;
    return job->add_tensor(job->plan, &item, job->context, error);
}

bool rq_export_add_stored(rq_export_plan *plan, bool single_experts, rq_item_adder *add_tensor,
                          void *context, rq_error *error) {
    const rq_checkpoint *source = plan->source;
    struct job job = {plan, add_tensor, context, .single_experts = single_experts};
    bool ok = rq_refuse_gguf_names(plan, error) && rq_skip_implied(plan, error);
    for (size_t i = 0; ok && i < source->tensor_count; i++)
        ok = add_as_stored(&job, &source->tensors[i], error);
    return ok;
}

static bool add_floats(rq_export_plan *plan, rq_item *item, void *dtype, rq_error *error) {
    return rq_export_add_floats(plan, item, *(const rq_dtype *)dtype, error);
}

bool rq_lay_out_hf(rq_export_plan *plan, rq_error *error) {
    if (!rq_refuse_foreign_layouts(plan->source, error))
        return false;
    rq_dtype dtype = rq_model_dtype(plan);
    rq_config_edit edit;
    const bool ok = rq_config_begin(&edit, plan, dtype, error) &&
                    rq_export_add_stored(plan, false, add_floats, &dtype, error) &&
                    rq_export_add_shards(plan, "pt", error);
    return rq_export_add_config(plan, &edit, ok, error);
}
