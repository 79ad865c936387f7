/* GLM-4 has a fused gate, biased queries, keys and values, and a rope that turns adjacent elements
 * in half of each head. Its later models add a norm after each block. Its mixture is DeepSeek's. */
#include <math.h>

#include "model/config.h"
#include "model/families/grouped_mixture.h"
#include "model/families/others/traits.h"

/* clang-format off */
static const rq_naming naming = {
    .prefix = "model.",
    .layers = "layers.",
    .modules = {
        [RQ_ATTENTION_POST_NORM]    = {"post_self_attn_layernorm", "post_attention_norm"},
        [RQ_GATE_UP]                = {"mlp.gate_up_proj",         "ffn_up"},
        [RQ_FEED_FORWARD_POST_NORM] = {"post_mlp_layernorm",       "post_ffw_norm"},
    },
    .base = &rq_decoder_naming,
};

static const rq_naming mixture_naming = {
    .prefix = "model.",
    .layers = "layers.",
    .modules = {[RQ_FEED_FORWARD_NORM] = {"post_attention_layernorm", "post_attention_norm"}},
    .base = &rq_grouped_mixture_naming,
};
/* clang-format on */

static void read_glm(rq_config_reader *config, rq_architecture *a) {
    rq_read_decoder(config, a,
                    (rq_usual_sizes){.kv_heads = 2, .head_dim = 128, .max_context = 131072});
    a->qkv_bias = rq_read_flag(config, "attention_bias", true);
}

static void read_glm4(rq_config_reader *config, rq_architecture *a) {
    read_glm(config, a);
    a->post_norms = true;
}

static void read_dense_arithmetic(rq_config_reader *config, rq_architecture *a) {
    rq_read_scales(config, a, 1.5625e-7);
    rq_read_only_rope(config, a, (rq_usual_rope){10000, .share = 0.5, .adjacent = true});
}

static const char *glm_obstacle(const rq_architecture *a) {
    return a->heads * a->head_dim != a->hidden ? "a GLM whose heads do not add up to hidden_size"
                                               : NULL;
}

/* The queries and keys of a model that also sees have their rows in another order. */
static bool has_rope_axes(const rq_gguf_facts *facts) {
    return rq_gguf_fact(facts, "rope.dimension_sections") > 0;
}

static void complete_config(rq_json_builder *config, const rq_gguf_facts *facts) {
    (void)facts;
    if (!rq_json_get(config->root, "partial_rotary_factor"))
        rq_json_add_float(config, config->root, "partial_rotary_factor", 1);
    rq_config_rule_out_usual_tokens(config);
}

static const rq_traits glm4_traits = {.mlx = {RQ_MLX_AS_STORED}};

const rq_family rq_glm = {
    .model_type = "glm",
    .model_class = "GlmForCausalLM",
    .base_class = "GlmModel",
    .naming = &naming,
    .activation_key = "hidden_act",
    .read_structure = read_glm,
    .read_arithmetic = read_dense_arithmetic,
    .gguf = {"chatglm", .obstacle = glm_obstacle, .complete_config = complete_config},
};

const rq_family rq_glm4 = {
    .model_type = "glm4",
    .model_class = "Glm4ForCausalLM",
    .base_class = "Glm4Model",
    .naming = &naming,
    .activation_key = "hidden_act",
    .read_structure = read_glm4,
    .read_arithmetic = read_dense_arithmetic,
    .gguf = {"glm4", .disowns = has_rope_axes, .predictors_are_layers = true,
             .complete_config = complete_config},
    .traits = &glm4_traits,
};

static void read_mixture(rq_config_reader *config, rq_architecture *a) {
    static const rq_usual_sizes usual = {.intermediate = 10944,
                                         .kv_heads = 8,
                                         .max_context = 131072,
                                         .experts = 128,
                                         .routes = 8,
                                         .expert_width = 1408};
    rq_read_decoder(config, a, usual);
    rq_read_grouped_mixture(
        config, a, &usual,
        (rq_usual_groups){.dense_layers = 1, .groups = 1, .kept_groups = 1, .scale = 1});
    a->qkv_bias = rq_read_flag(config, "attention_bias", false);
    a->head_norms = rq_read_flag(config, "use_qk_norm", false);
}

static void read_mixture_arithmetic(rq_config_reader *config, rq_architecture *a) {
    rq_read_scales(config, a, 1e-5);
    rq_read_only_rope(config, a, (rq_usual_rope){10000, .share = 0.5});
}

static bool routes_otherwise(const rq_gguf_facts *facts) {
    return rq_is_no_grouped_mixture(facts, true);
}

static void complete_mixture_config(rq_json_builder *config, const rq_gguf_facts *facts) {
    complete_config(config, facts);
    rq_complete_grouped_mixture(config, facts);
    rq_json_add_bool(config, config->root, "use_qk_norm",
                     rq_gguf_holds(facts, "blk.0.attn_q_norm.weight"));
}

static double hidden_over_heads(const cJSON *config) {
    return floor(cJSON_GetNumberValue(rq_config_get(config, "hidden_size")) /
                 cJSON_GetNumberValue(rq_config_get(config, "num_attention_heads")));
}

static const rq_traits mixture_traits = {
    .mlx = {RQ_MLX_AS_STORED, .required_key = "head_dim", .derive = hidden_over_heads},
};

const rq_family rq_glm4_moe = {
    .model_type = "glm4_moe",
    .model_class = "Glm4MoeForCausalLM",
    .base_class = "Glm4MoeModel",
    .naming = &mixture_naming,
    .activation_key = "hidden_act",
    .read_structure = read_mixture,
    .read_arithmetic = read_mixture_arithmetic,
    .gguf = {"glm4moe", .disowns = routes_otherwise, .obstacle = rq_grouped_mixture_obstacle,
             .predictors_are_layers = true, .entries = rq_grouped_mixture_entries,
             .keys = rq_grouped_mixture_keys, .complete_config = complete_mixture_config},
    .traits = &mixture_traits,
};
