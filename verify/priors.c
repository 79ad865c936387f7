/* Sensitivities without a text. */
#include "formats/names.h"
#include "model/family.h"
#include "verify/sensitivity.h"

/* The medians over the layers of SmolLM2-135M-Instruct, relative to its down projections. A module
 * that is not listed counts as one of those, and a fused one as its parts together. */
static const double priors[RQ_MODULE_COUNT] = {
    [RQ_QUERY] = 0.4,
    [RQ_KEY] = 0.3,
    [RQ_VALUE] = 1.7,
    [RQ_QUERY_KEY_VALUE] = 2.4,
    [RQ_ATTENTION_OUTPUT] = 0.3,
    [RQ_GATE] = 0.7,
    [RQ_EXPERTS_GATE] = 0.7,
    [RQ_SHARED_GATE] = 0.7,
};

/* That model's tied embedding weighs as three down projections a layer, and its outer layers
 * several times more than the rest. The others are guesses. */
static const double head_per_layer = 3, table_per_layer = 0.2, outer_layer = 3, lone_expert = 0.125;

static double prior_of(const rq_tensor *tensor, const rq_checkpoint *source, size_t layers) {
    const rq_role role = rq_role_of(tensor);
    if (role == RQ_EMBEDDING) {
        const bool predicts = tensor == rq_checkpoint_find_tied(source, RQ_HEAD_NAME);
        return (predicts ? head_per_layer : table_per_layer) * (double)rq_max(layers, 1);
    }
    const rq_address address = rq_parse_name(rq_naming_of(source->config), tensor->name);
    const long layer = rq_module_is_in_layer(address.module) ? (long)address.layer
                                                             : rq_layer_of(tensor->name, false);
    const bool is_outer = layer >= 0 && (layer == 0 || (size_t)layer + 1 == layers);
    double prior = priors[address.module] ? priors[address.module] : 1;
    if (role == RQ_EXPERT && tensor->shape.rank == 2)
        prior = lone_expert;
    return prior * (is_outer ? outer_layer : 1);
}

void rq_guess_sensitivities(const rq_allocation *allocation, const rq_checkpoint *source) {
    size_t layers = 0;
    for (size_t i = 0; i < source->tensor_count; i++)
        layers = rq_max(layers, (size_t)(rq_layer_of(source->tensors[i].name, true) + 1));
    for (size_t i = 0; i < allocation->count; i++)
        allocation->curves[i].sensitivity = prior_of(allocation->curves[i].tensor, source, layers);
}
