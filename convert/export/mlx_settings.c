#include <math.h>
#include <string.h>

#include "convert/export/mlx.h"
#include "model/config.h"
#include "model/family.h"
#include "model/rope.h"

void rq_mlx_default(rq_config_edit *edit, cJSON *object, const char *key, double value) {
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
            rq_mlx_default(edit, edit->language, sizes[i].key, (double)sizes[i].size);
    rq_mlx_default(edit, edit->language, "rms_norm_eps", a->norm_epsilon);
    if (!a->mixture.experts)
        return;
    set_bool(edit, "norm_topk_prob", a->mixture.renormalize);
    if (!rq_json_get(edit->language, "mlp_only_layers"))
        rq_json_add_array(&edit->json, edit->language,
                          rq_config_clear(edit->language, "mlp_only_layers"));
}

static double yarn_factor(const cJSON *config) {
    return cJSON_GetNumberValue(rq_json_get(rq_rope_settings(config), "factor"));
}

/* mlx-lm knows the gain only as a multiple of the usual one's excess, and has a default context of
 * its own. */
static void add_yarn(rq_config_edit *edit, cJSON *rope, const cJSON *config,
                     const rq_architecture *a) {
    size_t context = a->max_context;
    rq_config_size(config, "max_position_embeddings", context, UINT32_MAX, &context,
                   &(rq_error){0});
    rq_mlx_default(edit, rope, "original_max_position_embeddings", (double)context);
    rq_config_clear(rope, "mscale_all_dim");
    rq_config_clear(rope, "mscale");
    if (yarn_factor(config) > 1)
        rq_mlx_default(edit, rope, "mscale",
                       (a->ropes[0].gain - 1) / (0.1 * log(yarn_factor(config))));
}

/* A wrapper's language model is read from the newer key alone, and others from the older ones. */
static void add_rope(rq_config_edit *edit, const cJSON *config, const rq_architecture *a,
                     bool is_wrapped) {
    const cJSON *settings = rq_rope_settings(config);
    const cJSON *given = rq_rope_settings(edit->json.root);
    cJSON *rope = cJSON_IsObject(given) ? cJSON_Duplicate(given, true) : cJSON_CreateObject();
    rq_config_clear(edit->language, "rope_scaling");
    rq_config_clear(edit->language, "rope_parameters");
    if (!cJSON_AddItemToObject(edit->language, is_wrapped ? "rope_parameters" : "rope_scaling",
                               rope)) {
        cJSON_Delete(rope);
        edit->json.failed = true;
        return;
    }
    if (!rq_json_get(rope, "rope_type"))
        rq_json_add_string(&edit->json, rope, rq_config_clear(rope, "rope_type"),
                           rq_rope_type(rope));
    rq_config_clear(rope, "type");
    rq_config_clear(edit->language, "rope_theta");
    rq_mlx_default(edit, edit->language, "rope_theta", a->ropes[0].theta);
    rq_mlx_default(edit, rope, "rope_theta", a->ropes[0].theta);
    if (is_wrapped)
        rq_mlx_default(edit, rope, "partial_rotary_factor",
                       (double)a->ropes[0].dim / (double)a->head_dim);
    if (strcmp(rq_rope_type(settings), "yarn") == 0)
        add_yarn(edit, rope, config, a);
}

/* What mlx-lm would refuse, or run as another model, or NULL. */
static const char *obstacle(const rq_mlx_family *family, const cJSON *config,
                            const rq_architecture *a) {
    const cJSON *rope = rq_rope_settings(config);
    const size_t slowest = a->ropes[0].dim / 2 - 1;
    const bool is_scaled =
        a->ropes[0].frequencies[slowest] != rq_rope_frequency(&a->ropes[0], slowest);
    if (cJSON_IsFalse(rq_json_get(rope, "truncate")))
        return "YaRN without truncation";
    if (a->ropes[0].gain != 1 && !(yarn_factor(config) > 1))
        return "a gain on a rope that is not stretched";
    if (a->candidates != a->vocabulary)
        return "a head for only some of the tokens";
    if (family->ignores_rope_scaling && (is_scaled || a->ropes[0].gain != 1))
        return "this family with rope scaling";
    if (family->ignores_head_dim && a->heads * a->head_dim != a->hidden)
        return "this family with heads that do not add up to hidden_size";
    if (family->ignores_attention_bias && a->output_bias)
        return "this family with attention_bias";
    if (a->gated_attention && !rq_attention_interval(a))
        return "full attention at irregular intervals";
    const size_t window = rq_sliding_window(a);
    return window && window < a->max_context ? RQ_MLX_WINDOW : NULL;
}

bool rq_mlx_add_settings(rq_config_edit *edit, const rq_export_plan *plan,
                         const rq_mlx_family *family, const rq_architecture *a, rq_error *error) {
    const cJSON *config = plan->source->config;
    const char *cause = obstacle(family, config, a);
    if (cause)
        return rq_fail(error, "%s: mlx-lm does not run %s; " RQ_OTHER_TARGETS, plan->source->path,
                       cause);
    cJSON *root = edit->json.root;
    set_bool(edit, "tie_word_embeddings", rq_config_ties_embeddings(root));
    add_sizes(edit, a);
    add_rope(edit, config, a, family->needs_wrapper);
    if (family->needs_wrapper)
        rq_json_add_string(&edit->json, root, rq_config_clear(root, "model_type"),
                           rq_family_of(config)->wrapper);
    if (a->gated_attention) {
        rq_config_clear(edit->language, "full_attention_interval");
        rq_mlx_default(edit, edit->language, "full_attention_interval",
                       (double)rq_attention_interval(a));
    }
    return true;
}
