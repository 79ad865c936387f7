/* Sensitivities without a text. */
#include <string.h>

#include "formats/names.h"
#include "model/family.h"
#include "verify/sensitivity.h"

/* Relative to a down projection, without calibration. They are the medians over the layers of
 * SmolLM2-135M, SmolLM2-1.7B and GPT-2, which agree within a third. A module that is not listed
 * counts as a down projection. */
static const double priors[RQ_MODULE_COUNT] = {
    [RQ_POSITION_TABLE] = 6, [RQ_QUERY] = 0.35,          [RQ_KEY] = 0.3,
    [RQ_VALUE] = 2,          [RQ_QUERY_KEY_VALUE] = 2.7, [RQ_ATTENTION_OUTPUT] = 0.37,
    [RQ_GATE] = 0.7,         [RQ_EXPERTS_GATE] = 0.7,    [RQ_SHARED_GATE] = 0.7,
};

/* Heads do not agree: each of their weights counts 3 to over 100 times as much as one of a down
 * projection. The outer layers count 1 to 4 times the rest. The last two figures are guesses. */
static const double head_per_weight = 12, outer_layer = 2;
static const double table_per_layer = 0.2, lone_expert = 0.125;

struct scale {
    size_t layers;
    uint64_t down_weights; /* those of the largest linear layer */
};

/* A GGUF of an architecture that we do not know keeps its own names. */
static rq_address address_of(const rq_tensor *tensor, const rq_checkpoint *source) {
    const rq_naming *naming = rq_naming_of(source->config);
    const long layer = rq_starts_with(tensor->name, "blk.") ? rq_layer_of(tensor->name, true) : -1;
    if (layer < 0)
        return rq_parse_name(naming, tensor->name);
    const char *rest = strchr(tensor->name + strlen("blk."), '.') + 1;
    rq_address address = {RQ_DOWN, (size_t)layer, ""};
    for (rq_module module = RQ_ATTENTION_NORM; rq_module_is_in_layer(module); module++) {
        const rq_module_names *names = rq_names_of(naming, module);
        if (names ? rq_module_suffix(rest, names->gguf) != NULL
                  : module == RQ_QUERY_KEY_VALUE && rq_module_suffix(rest, "attn_qkv"))
            address.module = module;
    }
    return address;
}

static bool is_head(const rq_tensor *tensor, const rq_checkpoint *source) {
    const rq_tensor *head = rq_checkpoint_find_tied(source, RQ_HEAD_NAME);
    head = head ? head : rq_checkpoint_find_logical(source, "output.weight");
    return tensor == (head ? head : rq_checkpoint_find_logical(source, "token_embd.weight"));
}

static double prior_of(const rq_tensor *tensor, const rq_checkpoint *source, struct scale scale) {
    const rq_role role = rq_role_of(tensor);
    if (role == RQ_EMBEDDING && is_head(tensor, source))
        return head_per_weight * (double)rq_shape_count(&tensor->shape) /
               (double)scale.down_weights;
    if (role == RQ_EMBEDDING && !priors[tensor->module])
        return table_per_layer * (double)scale.layers;
    const rq_address address = address_of(tensor, source);
    const long layer = rq_module_is_in_layer(address.module) ? (long)address.layer
                                                             : rq_layer_of(tensor->name, false);
    const bool is_outer = layer >= 0 && (layer == 0 || (size_t)layer + 1 == scale.layers);
    double prior = priors[address.module] ? priors[address.module] : 1;
    if (role == RQ_EXPERT && tensor->shape.rank == 2)
        prior = lone_expert;
    return prior * (is_outer ? outer_layer : 1);
}

void rq_guess_sensitivities(const rq_allocation *allocation, const rq_checkpoint *source) {
    struct scale scale = {1, 1};
    for (const rq_tensor *tensor = source->tensors; tensor < source->tensors + source->tensor_count;
         tensor++) {
        scale.layers = rq_max(scale.layers, (size_t)(rq_layer_of(tensor->name, true) + 1));
        if (rq_role_of(tensor) == RQ_LINEAR)
            scale.down_weights = rq_max(scale.down_weights, rq_shape_count(&tensor->shape));
    }
    for (size_t i = 0; i < allocation->count; i++)
        allocation->curves[i].sensitivity = prior_of(allocation->curves[i].tensor, source, scale);
}
