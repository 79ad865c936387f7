#include <math.h>
#include <string.h>

#include "convert/export/mlx.h"
#include "formats/config.h"
#include "runtime/rope.h"

static void set_number(rq_config_edit *edit, cJSON *object, const char *key, double value) {
    if (!rq_json_get(object, key))
        rq_json_add_number(&edit->json, object, rq_config_clear(object, key), value);
}

static void set_bool(rq_config_edit *edit, const char *key, bool value) {
    rq_json_add_bool(&edit->json, edit->language, rq_config_clear(edit->language, key), value);
}

static void add_sizes(rq_config_edit *edit, const rq_architecture *a) {
    const struct {
        const char *key;
        size_t size;
    } sizes[] = {
        {"vocab_size", a->vocabulary},
        {"head_dim", a->head_dim},
        {"num_key_value_heads", a->kv_heads},
        {"max_position_embeddings", a->max_context},
        {"intermediate_size", a->intermediate ? a->intermediate : a->mixture.width},
        {"num_experts", a->mixture.experts},
        {"num_experts_per_tok", a->mixture.routes},
        {"decoder_sparse_step", a->mixture.experts > 0},
        {"linear_num_key_heads", a->delta.key_heads},
        {"linear_num_value_heads", a->delta.value_heads},
        {"linear_key_head_dim", a->delta.key_dim},
        {"linear_value_head_dim", a->delta.value_dim},
    };
    for (size_t i = 0; i < RQ_COUNT(sizes); i++)
        if (sizes[i].size)
            set_number(edit, edit->language, sizes[i].key, (double)sizes[i].size);
    set_number(edit, edit->language, "rms_norm_eps", a->norm_epsilon);
    if (!a->mixture.experts)
        return;
    set_bool(edit, "norm_topk_prob", a->mixture.renormalize);
    if (!rq_json_get(edit->language, "mlp_only_layers"))
        rq_json_add_array(&edit->json, edit->language,
                          rq_config_clear(edit->language, "mlp_only_layers"));
}

/* Qwen3.5 is read from the newer key alone, and most other families from the older ones. */
static void add_rope(rq_config_edit *edit, const rq_architecture *a) {
    const cJSON *given = rq_rope_settings(edit->json.root);
    cJSON *rope = cJSON_IsObject(given) ? cJSON_Duplicate(given, true) : cJSON_CreateObject();
    rq_config_clear(edit->language, "rope_scaling");
    rq_config_clear(edit->language, "rope_parameters");
    if (!cJSON_AddItemToObject(edit->language,
                               a->gated_attention ? "rope_parameters" : "rope_scaling", rope)) {
        cJSON_Delete(rope);
        edit->json.failed = true;
        return;
    }
    if (!rq_json_get(rope, "rope_type"))
        rq_json_add_string(&edit->json, rope, rq_config_clear(rope, "rope_type"),
                           rq_rope_type(rope));
    rq_config_clear(edit->language, "rope_theta");
    set_number(edit, edit->language, "rope_theta", a->rope_theta);
    set_number(edit, rope, "rope_theta", a->rope_theta);
    if (a->gated_attention)
        set_number(edit, rope, "partial_rotary_factor",
                   (double)a->rotary_dim / (double)a->head_dim);

    /* It knows YaRN's gain only as a multiple of the usual one's excess. */
    const cJSON *factor = rq_json_get(rope, "factor");
    if (rq_json_get(rope, "attention_factor") && factor && factor->valuedouble > 1) {
        rq_config_clear(rope, "mscale_all_dim");
        rq_json_add_number(&edit->json, rope, rq_config_clear(rope, "mscale"),
                           (a->rope_gain - 1) / (0.1 * log(factor->valuedouble)));
    }
}

bool rq_mlx_add_settings(rq_config_edit *edit, const rq_shipment *shipment,
                         const rq_architecture *a, rq_error *error) {
    const rq_checkpoint *source = shipment->source;
    if (cJSON_IsFalse(rq_json_get(rq_rope_settings(source->config), "truncate")))
        return rq_fail(error, "%s: mlx-lm does not run YaRN without truncation", source->path);
    if (a->candidates != a->vocabulary)
        return rq_fail(error, "%s: mlx-lm does not run a head for only some of the tokens",
                       source->path);
    if (a->mixture.experts && !a->gated_attention &&
        a->rope_frequencies[a->rotary_dim / 2 - 1] != rq_rope_frequency(a, a->rotary_dim / 2 - 1))
        rq_warn(shipment->observer, "mlx-lm ignores the rope scaling of a Qwen3-MoE");
    if (a->is_windowed)
        rq_warn(shipment->observer,
                "mlx-lm may ignore the sliding window, which matters past %zu tokens",
                a->max_context);
    set_bool(edit, "tie_word_embeddings", rq_config_ties_embeddings(edit->json.root));
    add_sizes(edit, a);
    add_rope(edit, a);
    if (!a->gated_attention)
        return true;

    cJSON *root = edit->json.root;
    rq_json_add_string(&edit->json, root, rq_config_clear(root, "model_type"),
                       a->mixture.experts ? "qwen3_5_moe" : "qwen3_5");
    const size_t interval = rq_attention_interval(a);
    rq_config_clear(edit->language, "full_attention_interval");
    set_number(edit, edit->language, "full_attention_interval", (double)interval);
    return interval ||
           rq_fail(error, "%s: mlx-lm needs full attention at a regular interval", source->path);
}
