#include "formats/usual.h"

#include <string.h>

#include "formats/experts.h"
#include "formats/names.h"
#include "model/families/others/traits.h"
#include "model/family.h"

#define EXPERTS ".experts."
#define MLP ".mlp."

static const char *const projections[] = {"gate_proj.weight", "up_proj.weight", "down_proj.weight"};

/* What follows "experts." in the stored names of the three projections. */
static const rq_stored expert_forms[][3] = {
    [RQ_EXPERTS_NAMED] = {{"*.gate_proj.weight", .share = RQ_BY_EXPERT},
                          {"*.up_proj.weight", .share = RQ_BY_EXPERT},
                          {"*.down_proj.weight", .share = RQ_BY_EXPERT}},
    [RQ_EXPERTS_NUMBERED] = {{"*.w1.weight", .share = RQ_BY_EXPERT},
                             {"*.w3.weight", .share = RQ_BY_EXPERT},
                             {"*.w2.weight", .share = RQ_BY_EXPERT}},
    [RQ_EXPERTS_FUSED] = {{"gate_up_proj", .share = RQ_GATE_HALF},
                          {"gate_up_proj", .share = RQ_UP_HALF},
                          {"down_proj", .share = RQ_WHOLE}},
};

/* The other towers' names mostly tell where a multimodal model keeps its language model. */
static rq_nesting nesting_of(const rq_checkpoint *checkpoint, bool is_flat) {
    static const char *const beside[] = {"vision_tower.*",          "vision_model.*",
                                         "audio_tower.*",           "vision_embed_tokens.*",
                                         "multi_modal_projector.*", NULL};
    if (!rq_json_get(checkpoint->config, "text_config") || is_flat)
        return RQ_NOT_NESTED;
    for (size_t i = 0; i < checkpoint->tensor_count; i++)
        if (rq_matches_any(checkpoint->tensors[i].name, beside))
            return RQ_NESTED_OUTSIDE;
    return RQ_NESTED_INSIDE;
}

/* Changes only what follows "experts." in the stored name. */
static bool assume_experts(rq_tensor *tensor, rq_expert_storage experts, rq_arena *arena,
                           rq_error *error) {
    const char *name = tensor->stored.name, *rest = strstr(tensor->name, EXPERTS);
    const char *stored_rest = strstr(name, EXPERTS);
    if (!rest || !stored_rest || !rq_is_expert_stack(tensor))
        return true;
    for (size_t i = 0; i < RQ_COUNT(projections); i++)
        if (strcmp(rest + strlen(EXPERTS), projections[i]) == 0) {
            tensor->stored.share = expert_forms[experts][i].share;
            tensor->stored.name =
                rq_arena_printf(arena, error, "%.*s" EXPERTS "%s", (int)(stored_rest - name), name,
                                expert_forms[experts][i].name);
        }
    return tensor->stored.name;
}

/* Quantizers take fused experts apart, or make a module's weight of a whole stack. As floats,
 * transformers would load neither. */
static bool loads_as_stored(const rq_tensor *tensor, rq_expert_storage experts) {
    if (tensor->stored.share == RQ_BY_EXPERT)
        return experts != RQ_EXPERTS_FUSED;
    return !rq_ends_with(tensor->stored.name, ".weight") || tensor->stored.transposed ||
           !rq_is_routed_stack(tensor);
}

static bool is_unrecorded(const rq_checkpoint *checkpoint, const rq_tensor *tensor) {
    return strcmp(checkpoint->format, "mlx") == 0 || !tensor->stored.name;
}

/* The first expert takes the stack's place. */
static bool split_stack(rq_checkpoint *checkpoint, size_t index, const char *single,
                        rq_error *error) {
    const rq_tensor stack = checkpoint->tensors[index];
    const int prefix = (int)(strstr(stack.name, EXPERTS) - stack.name);
    for (size_t i = 0; i < stack.shape.dims[0]; i++) {
        rq_tensor expert = rq_tensor_matrix(&stack, i);
        expert.name = rq_arena_printf(&checkpoint->arena, error, "%.*s" EXPERTS "%zu.%s.weight",
                                      prefix, stack.name, i, single);
        if (!expert.name || (i && !rq_checkpoint_add(checkpoint, &expert, error)))
            return false;
        if (!i)
            checkpoint->tensors[index] = expert;
    }
    return true;
}

static bool respell(const char **name, const char *from, const char *to, rq_arena *arena,
                    rq_error *error) {
    const char *at = strstr(*name, from);
    return !at || (*name = rq_arena_printf(arena, error, "%.*s%s%s", (int)(at - *name), *name, to,
                                           at + strlen(from)));
}

/* What we run has the usual names for its router and its stacks, whatever their block is called. */
static bool rename_sparse_moe_block(rq_checkpoint *checkpoint, rq_error *error) {
    if (!rq_stack_numbered_experts(checkpoint, error))
        return false;
    for (size_t i = 0; i < checkpoint->tensor_count; i++) {
        rq_tensor *tensor = &checkpoint->tensors[i];
        if ((rq_is_expert_stack(tensor) || rq_ends_with(tensor->name, ".gate.weight")) &&
            !respell(&tensor->name, RQ_SPARSE_MOE_BLOCK, MLP, &checkpoint->arena, error))
            return false;
    }
    return rq_checkpoint_sort(checkpoint, error);
}

/* What we only convert has transformers' name for the block, and keeps its experts singly. */
static bool restore_sparse_moe_block(rq_checkpoint *checkpoint, rq_error *error) {
    static const char *const singles[] = {"w1", "w3", "w2"};
    for (size_t i = 0, count = checkpoint->tensor_count; i < count; i++) {
        rq_tensor *tensor = &checkpoint->tensors[i];
        if (!is_unrecorded(checkpoint, tensor))
            continue;
        if (!respell(&tensor->name, MLP, RQ_SPARSE_MOE_BLOCK, &checkpoint->arena, error))
            return false;
        const char *rest = rq_is_expert_stack(tensor) ? strstr(tensor->name, EXPERTS) : NULL;
        for (size_t j = 0; rest && j < RQ_COUNT(projections); j++)
            if (strcmp(rest + strlen(EXPERTS), projections[j]) == 0 &&
                !split_stack(checkpoint, i, singles[j], error))
                return false;
    }
    return rq_checkpoint_sort(checkpoint, error);
}

static bool assume_name(rq_tensor *tensor, const rq_traits *traits, rq_nesting nesting,
                        rq_arena *arena, rq_error *error) {
    rq_stored *stored = &tensor->stored;
    *stored = (rq_stored){.name = rq_stored_name(arena, tensor->name, nesting, error)};
    return stored->name && (!traits->has_sparse_moe_block ||
                            respell(&stored->name, MLP, RQ_SPARSE_MOE_BLOCK, arena, error));
}

bool rq_assume_usual_storage(rq_checkpoint *checkpoint, rq_error *error) {
    const rq_traits traits = rq_traits_of(checkpoint->config);
    if (traits.has_sparse_moe_block &&
        !(rq_family_of(checkpoint->config) ? rename_sparse_moe_block(checkpoint, error)
                                           : restore_sparse_moe_block(checkpoint, error)))
        return false;
    const rq_nesting nesting = nesting_of(checkpoint, traits.is_flat);
    rq_arena *arena = &checkpoint->arena;
    for (size_t i = 0; i < checkpoint->tensor_count; i++) {
        rq_tensor *tensor = &checkpoint->tensors[i];
        const bool unknown = is_unrecorded(checkpoint, tensor);
        if (unknown && !assume_name(tensor, &traits, nesting, arena, error))
            return false;
        if ((unknown || !loads_as_stored(tensor, traits.experts)) &&
            !assume_experts(tensor, traits.experts, arena, error))
            return false;
    }
    return true;
}

const rq_tensor *rq_find_foreign_tensor(const rq_checkpoint *checkpoint) {
    static const char *const in_any_family[] = {"*.self_attn.embed_q.weight", "*.switch_glu.*",
                                                "*.experts.gate_up_proj.weight", NULL};
    const char *const *own = rq_traits_of(checkpoint->config).foreign_names;
    for (size_t i = 0; i < checkpoint->tensor_count; i++) {
        const char *name = checkpoint->tensors[i].stored.name;
        if (rq_matches_any(name, in_any_family) || (own && rq_matches_any(name, own)))
            return &checkpoint->tensors[i];
    }
    return NULL;
}
