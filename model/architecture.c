#include "model/architecture.h"

#include <stdio.h>
#include <string.h>

#include "base/arith.h"
#include "model/config.h"
#include "model/family.h"

static const char *const activation_names[][4] = {
    [RQ_SILU] = {"silu", "swish"},
    [RQ_GELU_TANH] = {"gelu_pytorch_tanh", "gelu_new", "gelu_fast"},
};

const char *rq_activation_name(rq_activation activation) {
    return activation_names[activation][0];
}

static bool refuse_family(const cJSON *config, rq_error *error) {
    if (!rq_config_architecture(config))
        return rq_fail(error, "it has no model_type");
    char names[768] = "";
    for (const rq_family *const *family = rq_families; *family; family++)
        if ((*family)->read_structure)
            snprintf(names + strlen(names), sizeof names - strlen(names), "%s%s",
                     *names ? ", " : "",
                     (*family)->wrapper ? (*family)->wrapper : (*family)->model_type);
    return rq_fail(error, "the architecture '%s' converts, but does not run (these do: %s)",
                   rq_config_architecture(config), names);
}

static void lend_keys(rq_architecture *a, rq_layer_kind *kind) {
    rq_layer_kind *lender = &a->kinds[kind->lender];
    if (!lender->lends) {
        lender->lends = true;
        lender->lent_at = (uint32_t)a->carried;
        a->carried += 2 * lender->kv.count * lender->kv.dim;
    }
    kind->cache = lender->cache;
    kind->lent_at = lender->lent_at;
}

void rq_architecture_complete(rq_architecture *a) {
    size_t deltas = 0;
    a->attention_layers = 0;
    a->carried = a->layers * a->layer_input;
    for (rq_layer_kind *kind = a->kinds; kind < a->kinds + a->layers; kind++) {
        if (!kind->kv.count)
            kind->kv = (rq_heads){a->kv_heads, a->head_dim};
        if (!kind->intermediate)
            kind->intermediate = (uint32_t)a->intermediate;
        if (kind->borrows)
            lend_keys(a, kind);
        else
            kind->cache = (uint16_t)(kind->delta ? deltas++ : a->attention_layers++);
        a->widest.head_dim = rq_max(a->widest.head_dim, kind->kv.dim);
        a->widest.keys = rq_max(a->widest.keys, kind->kv.count * kind->kv.dim);
        a->widest.intermediate = rq_max(a->widest.intermediate, kind->intermediate);
    }
}

rq_heads rq_cached_heads(const rq_architecture *a, size_t cache) {
    const rq_layer_kind *kind = a->kinds;
    while (kind->delta || kind->cache != cache)
        kind++;
    return kind->kv;
}

size_t rq_cached_keys(const rq_architecture *a) {
    size_t keys = 0;
    for (size_t i = 0; i < a->attention_layers; i++) {
        const rq_heads kv = rq_cached_heads(a, i);
        keys += kv.count * kv.dim;
    }
    return keys;
}

bool rq_architecture_read_structure(rq_architecture *a, const cJSON *json, rq_error *error) {
    *a = (rq_architecture){.family = rq_family_of(json),
                           .embedding_scale = 1,
                           .residual_scale = 1,
                           .logit_scale = 1,
                           .mixture.scale = 1};
    if (!a->family || !a->family->read_structure)
        return refuse_family(json, error);

    rq_config_reader config = {json, error, false};
    a->family->read_structure(&config, a);
    a->candidates = a->vocabulary;
    rq_architecture_complete(a);

    const cJSON *by_layer = rq_config_get(json, "per_layer_config");
    if (by_layer && by_layer->child && !a->family->reads_per_layer_config)
        rq_refuse(&config, "a model with a per_layer_config converts, but does not run");
    return !config.failed;
}

static void read_activation(rq_config_reader *config, rq_architecture *a) {
    const char *name = cJSON_GetStringValue(rq_config_get(config->json, a->family->activation_key));
    a->activation = a->family->activation;
    if (name && !rq_matches_any(name, activation_names[a->activation]))
        rq_refuse(config, "the activation '%s' does not run (%s does)", name,
                  rq_activation_name(a->activation));
}

bool rq_architecture_read(rq_architecture *a, const cJSON *json, rq_error *error) {
    if (!rq_architecture_read_structure(a, json, error))
        return false;
    rq_config_reader config = {json, error, false};
    a->family->read_arithmetic(&config, a);
    read_activation(&config, a);
    rq_require_flag(&config, "is_causal", true);
    rq_require_flag(&config, "rope_traditional", false); /* mlx-lm's, and the next two Drama's */
    rq_require_flag(&config, "rotary_interleaved", false);
    rq_require_flag(&config, "layernorm_zero_centered_gamma", true);
    return !config.failed && rq_config_refuse_additions(json, error);
}

size_t rq_attention_interval(const rq_architecture *a) {
    size_t interval = 1;
    while (interval <= a->layers && a->kinds[interval - 1].delta)
        interval++;
    for (size_t i = 0; i < a->layers; i++)
        if (a->kinds[i].delta != ((i + 1) % interval != 0))
            return 0;
    return interval;
}

size_t rq_sliding_window(const rq_architecture *a) {
    for (size_t i = 0; i < a->layers; i++)
        if (a->kinds[i].window)
            return a->kinds[i].window;
    return 0;
}
