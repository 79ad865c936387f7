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
        [RQ_LATENT_UP]       = {"self_attn.kv_b_proj",          "attn_kv_b"},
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
    .traits = &traits,
};
