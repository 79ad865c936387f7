#include "model/layers.h"

#include <string.h>

#include "model/config.h"
#include "quant/band.h"

static bool read_expert_sizes(rq_mixture_sizes *sizes, const cJSON *config, bool hybrid,
                              rq_error *error) {
    const char *key =
        rq_config_get(config, "num_local_experts") ? "num_local_experts" : "num_experts";
    sizes->renormalize = hybrid || cJSON_IsTrue(rq_config_get(config, "norm_topk_prob"));
    return rq_config_size(config, key, 0, RQ_MAX_EXPERTS, &sizes->experts, error) &&
           rq_config_size(config, "num_experts_per_tok", 8,
                          sizes->experts < RQ_MAX_ROUTES ? sizes->experts : RQ_MAX_ROUTES,
                          &sizes->routes, error) &&
           rq_config_size(config, "moe_intermediate_size", 0, RQ_MAX_COLS, &sizes->width, error) &&
           (!hybrid || rq_config_size(config, "shared_expert_intermediate_size", 0, RQ_MAX_COLS,
                                      &sizes->shared_width, error));
}

bool rq_read_mixtures(rq_architecture *a, const cJSON *config, bool hybrid, rq_error *error) {
    size_t step = 1;
    if (!read_expert_sizes(&a->mixture, config, hybrid, error) ||
        (!hybrid && !rq_config_size(config, "decoder_sparse_step", 1, SIZE_MAX, &step, error)))
        return false;
    if (a->mixture.width == 1 || a->hidden == 1)
        return rq_fail(error, "an expert's matrices need more than one row");
    for (size_t i = 0; i < a->layers; i++)
        a->kinds[i].mixture = (i + 1) % step == 0;
    const cJSON *dense = hybrid ? NULL : rq_config_get(config, "mlp_only_layers"), *item;
    cJSON_ArrayForEach(item, dense) {
        uint64_t layer;
        if (rq_json_uint(item, &layer) && layer < a->layers)
            a->kinds[layer].mixture = false;
    }
    return true;
}

static bool read_layer_types(rq_architecture *a, const cJSON *config, rq_error *error) {
    const cJSON *types = rq_config_get(config, "layer_types");
    const cJSON *type = cJSON_IsArray(types) ? types->child : NULL;
    size_t interval = 1;
    if (!types && !rq_config_size(config, "full_attention_interval", 4, SIZE_MAX, &interval, error))
        return false;
    for (size_t i = 0; i < a->layers; i++) {
        const char *name = (i + 1) % interval ? "linear_attention" : "full_attention";
        if (types && !(name = cJSON_GetStringValue(type)))
            return rq_fail(error, "layer_types must name a type for each layer");
        a->kinds[i].delta = strcmp(name, "linear_attention") == 0;
        if (!a->kinds[i].delta && strcmp(name, "full_attention") != 0)
            return rq_fail(error, "the layer type '%s' does not run", name);
        a->delta.layers += a->kinds[i].delta;
        type = type ? type->next : NULL;
    }
    return true;
}

bool rq_read_delta_nets(rq_architecture *a, const cJSON *config, rq_error *error) {
    enum { MAX_HEADS = 256 };
    rq_delta_sizes *d = &a->delta;
    if (!read_layer_types(a, config, error) ||
        !rq_config_size(config, "linear_num_key_heads", 16, MAX_HEADS, &d->key_heads, error) ||
        !rq_config_size(config, "linear_num_value_heads", 32, MAX_HEADS, &d->value_heads, error) ||
        !rq_config_size(config, "linear_key_head_dim", 128, RQ_MAX_HEAD_DIM, &d->key_dim, error) ||
        !rq_config_size(config, "linear_value_head_dim", 128, RQ_MAX_HEAD_DIM, &d->value_dim,
                        error) ||
        !rq_config_size(config, "linear_conv_kernel_dim", 4, RQ_MAX_TAPS, &d->taps, error))
        return false;
    d->channels = 2 * d->key_heads * d->key_dim + d->value_heads * d->value_dim;
    return d->value_heads % d->key_heads == 0 ||
           rq_fail(error, "linear_num_key_heads must divide linear_num_value_heads");
}
