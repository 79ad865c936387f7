/* DeepSeek-V3 has latent attention and a grouped mixture. Kimi K2 is one with other sizes. */
#include <math.h>

#include "model/families/grouped_mixture.h"
#include "model/families/others/traits.h"

/* clang-format off */
static const rq_naming naming = {
    .prefix = "model.",
    .layers = "layers.",
    .modules = {
        [RQ_QUERY_DOWN]      = {"self_attn.q_a_proj",           "attn_q_a"},
        [RQ_QUERY_DOWN_NORM] = {"self_attn.q_a_layernorm",      "attn_q_a_norm"},
        [RQ_QUERY_UP]        = {"self_attn.q_b_proj",           "attn_q_b"},
        [RQ_LATENT_DOWN]     = {"self_attn.kv_a_proj_with_mqa", "attn_kv_a_mqa"},
        [RQ_LATENT_NORM]     = {"self_attn.kv_a_layernorm",     "attn_kv_a_norm"},
        [RQ_LATENT_UP]       = {"self_attn.kv_b_proj",          "attn_kv_b", RQ_GGUF_PARTED},
        [RQ_LATENT_KEYS]     = {"self_attn.k_b_proj",           "attn_k_b"},
        [RQ_LATENT_VALUES]   = {"self_attn.v_b_proj",           "attn_v_b"},
    },
    .base = &rq_grouped_mixture_naming,
};
/* clang-format on */

static const rq_usual_sizes usual = {
    .intermediate = 18432,
    .head_dim = 64, /* which the latent's size replaces */
    .max_context = 4096,
    .experts = 256,
    .routes = 8,
    .expert_width = 2048,
};

static void read_latent(rq_config_reader *config, rq_architecture *a) {
    rq_latent_sizes *latent = &a->latent;
    if (!rq_is_null(config, "q_lora_rank"))
        latent->query_rank = rq_read_size(config, "q_lora_rank", 1536, RQ_MAX_WIDTH);
    latent->plain_dim = rq_read_size(config, "qk_nope_head_dim", 128, RQ_MAX_HEAD_DIM);
    latent->value_dim = rq_read_size(config, "v_head_dim", 128, RQ_MAX_HEAD_DIM);
    latent->rope_dim = rq_read_size(config, "qk_rope_head_dim", 64, RQ_MAX_HEAD_DIM - 1);
    latent->rank = rq_read_size(config, "kv_lora_rank", 512, RQ_MAX_HEAD_DIM - latent->rope_dim);
    if (a->kv_heads != a->heads)
        rq_refuse(config, "num_key_value_heads must equal num_attention_heads");
    a->kv_heads = 1;
    a->head_dim = latent->rope_dim + latent->rank;
    a->qkv_bias = a->output_bias = rq_read_flag(config, "attention_bias", false);
}

static void read_structure(rq_config_reader *config, rq_architecture *a) {
    rq_read_decoder(config, a, usual);
    read_latent(config, a);
    rq_read_grouped_mixture(
        config, a, &usual,
        (rq_usual_groups){.dense_layers = 3, .groups = 8, .kept_groups = 4, .scale = 2.5});
}

static void read_arithmetic(rq_config_reader *config, rq_architecture *a) {
    const rq_latent_sizes *latent = &a->latent;
    const bool adjacent =
        rq_read_flag(config, "rope_interleave", !rq_is_null(config, "rope_interleave"));
    rq_read_scales(config, a, 1e-6);
    rq_read_only_rope(config, a,
                      (rq_usual_rope){10000, .head_dim = latent->rope_dim, .adjacent = adjacent});
    a->attention_scale = (float)(rq_rope_latent_gain(&a->ropes[0]) /
                                 sqrt((double)(latent->plain_dim + latent->rope_dim)));
}

/* A GGUF has a tenth of mscale_all_dim under this key. */
#define LOG_MULTIPLIER "rope.scaling.yarn_log_multiplier"

static double mscale_all_dim(const rq_architecture *a) {
    return cJSON_GetNumberValue(rq_json_get(a->ropes[0].settings, "mscale_all_dim"));
}

/* llama.cpp takes a model of these sizes for one whose queries have a single projection. */
static bool passes_for_lite(const rq_architecture *a) {
    return a->layers == 26 || a->layers == 27 || (a->layers == 48 && a->vocabulary == 128256);
}

static const char *obstacle(const rq_architecture *a) {
    const rq_rope *rope = &a->ropes[0];
    if (!rope->adjacent)
        return "a DeepSeek without rope_interleave";
    if (!rq_rope_is(rope, "default") &&
        !(rq_rope_is(rope, "yarn") && mscale_all_dim(a) > 0 && rope->gain == 1))
        return "a DeepSeek with other rope scaling than YaRN whose mscale is its mscale_all_dim";
    /* It gives the latents' norms this epsilon too. Published models have up to ten times theirs.
     */
    if (a->norm_epsilon > 1e-5f)
        return "a DeepSeek whose rms_norm_eps is above 1e-5";
    if (a->latent.query_rank && passes_for_lite(a))
        return "a DeepSeek with a q_lora_rank and this number of layers";
    return rq_grouped_mixture_obstacle(a);
}

static rq_gguf_entries entries(rq_config_reader *config, const rq_architecture *a) {
    const rq_latent_sizes *l = &a->latent;
    const bool is_scaled = rq_rope_is(&a->ropes[0], "yarn");
    rq_gguf_entries own = {{
        {"attention.q_lora_rank", .value = (double)l->query_rank},
        {"attention.kv_lora_rank", .value = (double)l->rank},
        {"attention.value_length", .value = (double)l->rank},
        {"attention.key_length_mla", .value = (double)(l->plain_dim + l->rope_dim)},
        {"attention.value_length_mla", .value = (double)l->value_dim},
        {is_scaled ? LOG_MULTIPLIER : NULL, RQ_GGUF_REAL, .value = mscale_all_dim(a) / 10},
    }};
    rq_gguf_add_entries(&own, rq_grouped_mixture_entries(config, a).rows);
    return own;
}

/* DeepSeek-V2 routes otherwise, and other models scale their scores in ways of their own. */
static bool is_another_model(const rq_gguf_facts *facts) {
    const bool is_scaled = rq_gguf_fact(facts, "rope.scaling.factor") > 1;
    return rq_is_no_grouped_mixture(facts, false) ||
           rq_gguf_fact(facts, "attention.temperature_scale") > 0 ||
           rq_gguf_fact_or(facts, "rope.scaling.attn_factor", 1) != 1 ||
           (is_scaled && !(rq_gguf_fact(facts, LOG_MULTIPLIER) > 0));
}

/* Files that have attn_kv_b whole give a head's sizes under the plain keys. */
static void complete_config(rq_json_builder *config, const rq_gguf_facts *facts) {
    const double rope_dim = rq_gguf_fact(facts, "rope.dimension_count");
    const double key_dim = rq_gguf_fact_or(facts, "attention.key_length_mla",
                                           rq_gguf_fact(facts, "attention.key_length"));
    const double query_rank = rq_gguf_fact(facts, "attention.q_lora_rank");
    rq_complete_grouped_mixture(config, facts);
    rq_config_drop(config, "head_dim");
    rq_config_drop(config, "partial_rotary_factor");
    rq_config_put(config, "num_key_value_heads", rq_gguf_fact(facts, "attention.head_count"));
    rq_config_put(config, "q_lora_rank", query_rank > 0 ? query_rank : NAN);
    rq_config_put(config, "kv_lora_rank", rq_gguf_fact(facts, "attention.kv_lora_rank"));
    rq_config_put(config, "qk_rope_head_dim", rope_dim);
    rq_config_put(config, "qk_nope_head_dim", key_dim - rope_dim);
    rq_config_put(config, "v_head_dim",
                  rq_gguf_fact_or(facts, "attention.value_length_mla",
                                  rq_gguf_fact(facts, "attention.value_length")));
    cJSON *scaling = cJSON_GetObjectItemCaseSensitive(config->root, "rope_scaling");
    for (int i = 0; scaling && i < 2; i++)
        rq_json_add_float(config, scaling, i ? "mscale_all_dim" : "mscale",
                          10 * rq_gguf_fact(facts, LOG_MULTIPLIER));
}

static const rq_traits traits = {.mlx = {RQ_MLX_AS_STORED, .scalings = {"linear", "yarn"}}};

const rq_family rq_deepseek_v3 = {
    .model_type = "deepseek_v3",
    .synonym = "kimi_k2",
    .model_class = "DeepseekV3ForCausalLM",
    .base_class = "DeepseekV3Model",
    .naming = &naming,
    .activation_key = "hidden_act",
    .read_structure = read_structure,
    .read_arithmetic = read_arithmetic,
    .gguf = {"deepseek2", .disowns = is_another_model, .obstacle = obstacle,
             .states_yarn_ramp = true, .predictors_are_layers = true, .entries = entries,
             .keys = rq_grouped_mixture_keys, .complete_config = complete_config},
    .traits = &traits,
};
