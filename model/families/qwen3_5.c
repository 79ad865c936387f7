/* Qwen3.5 has a gated delta net in most layers, and gated attention in the rest. Qwen3-Next is the
 * same model with the delta net's projections fused. */
#include "model/config.h"
#include "model/families/decoder.h"
#include "model/families/others/traits.h"

/* clang-format off */
static const rq_naming naming = {
    .prefix = "model.",
    .layers = "layers.",
    .modules = {
        [RQ_DELTA_QKV]         = {"linear_attn.in_proj_qkv", "attn_qkv",    RQ_GGUF_VALUE_ROWS},
        [RQ_DELTA_Z]           = {"linear_attn.in_proj_z",   "attn_gate",   RQ_GGUF_VALUE_ROWS},
        [RQ_DELTA_A]           = {"linear_attn.in_proj_a",   "ssm_alpha",   RQ_GGUF_VALUE_HEADS},
        [RQ_DELTA_B]           = {"linear_attn.in_proj_b",   "ssm_beta",    RQ_GGUF_VALUE_HEADS},
        [RQ_DELTA_CONVOLUTION] = {"linear_attn.conv1d",      "ssm_conv1d",  RQ_GGUF_VALUE_ROWS | RQ_GGUF_SQUEEZED},
        [RQ_DELTA_LOG_RATE]    = {"linear_attn.A_log",       "ssm_a",       RQ_GGUF_VALUE_HEADS | RQ_GGUF_NEGATED_EXP},
        [RQ_DELTA_STEP_BIAS]   = {"linear_attn.dt_bias",     "ssm_dt.bias", RQ_GGUF_VALUE_HEADS, .ollama = "ssm_dt"},
        [RQ_DELTA_NORM]        = {"linear_attn.norm",        "ssm_norm"},
        [RQ_DELTA_OUTPUT]      = {"linear_attn.out_proj",    "ssm_out",     RQ_GGUF_VALUE_COLUMNS},

        [RQ_FEED_FORWARD_NORM] = {"post_attention_layernorm", "post_attention_norm", RQ_GGUF_PLUS_ONE},

        [RQ_PREDICTOR_INPUT]       = {"mtp.fc",                    "nextn.eh_proj"},
        [RQ_PREDICTOR_TOKEN_NORM]  = {"mtp.pre_fc_norm_embedding", "nextn.enorm",            RQ_GGUF_PLUS_ONE},
        [RQ_PREDICTOR_STREAM_NORM] = {"mtp.pre_fc_norm_hidden",    "nextn.hnorm",            RQ_GGUF_PLUS_ONE},
        [RQ_PREDICTOR_FINAL_NORM]  = {"mtp.norm",                  "nextn.shared_head_norm", RQ_GGUF_PLUS_ONE},
    },
    .base = &rq_decoder_naming,
};

static const rq_naming next_naming = {
    .prefix = "model.",
    .layers = "layers.",
    .modules = {
        [RQ_DELTA_QKVZ] = {"linear_attn.in_proj_qkvz", "ssm_in", RQ_GGUF_PARTED},
        [RQ_DELTA_BA]   = {"linear_attn.in_proj_ba",   "ssm_ba"},
    },
    .base = &naming,
};
/* clang-format on */

static const rq_usual_sizes usual = {.head_dim = 256, .max_context = 32768, .routes = 8};

static void read_delta_nets(rq_config_reader *config, rq_architecture *a) {
    enum { MAX_HEADS = 256 };
    rq_delta_sizes *d = &a->delta;
    bool delta[RQ_MAX_LAYERS];
    if (!rq_read_layer_types(config, "linear_attention", a->layers, delta)) {
        const size_t interval = rq_read_size(config, "full_attention_interval", 4, SIZE_MAX);
        for (size_t i = 0; i < a->layers; i++)
            delta[i] = (i + 1) % interval;
    }
    for (size_t i = 0; i < a->layers; i++)
        d->layers += a->kinds[i].delta = delta[i];

    d->key_heads = rq_read_size(config, "linear_num_key_heads", 16, MAX_HEADS);
    d->value_heads = rq_read_size(config, "linear_num_value_heads", 32, MAX_HEADS);
    d->key_dim = rq_read_size(config, "linear_key_head_dim", 128, RQ_MAX_HEAD_DIM);
    d->value_dim = rq_read_size(config, "linear_value_head_dim", 128, RQ_MAX_HEAD_DIM);
    d->taps = rq_read_size(config, "linear_conv_kernel_dim", 4, RQ_MAX_TAPS);
    d->channels = 2 * d->key_heads * d->key_dim + d->value_heads * d->value_dim;
    if (d->value_heads % d->key_heads)
        rq_refuse(config, "linear_num_key_heads must divide linear_num_value_heads");
}

static void read_blocks(rq_config_reader *config, rq_architecture *a) {
    read_delta_nets(config, a);
    a->head_norms = a->gated_attention = a->centred_norms = true;
    a->qkv_bias = a->output_bias = rq_read_flag(config, "attention_bias", false);
    rq_require_flag(config, "attn_output_gate", true);
    rq_require_flag(config, "use_qk_norm", true);
    rq_require_flag(config, "shared_expert_gate", true);
}

static void read_dense(rq_config_reader *config, rq_architecture *a) {
    rq_read_decoder(config, a, usual);
    read_blocks(config, a);
}

static void read_mixture(rq_config_reader *config, rq_architecture *a) {
    rq_read_mixture_decoder(config, a, usual, 1, NULL);
    a->mixture.renormalize = a->mixture.shared_gate = true;
    a->mixture.shared_width =
        rq_read_size(config, "shared_expert_intermediate_size", 0, RQ_MAX_WIDTH);
    read_blocks(config, a);
}

static void read_next(rq_config_reader *config, rq_architecture *a) {
    rq_usual_sizes sizes = usual;
    sizes.kv_heads = 2;
    sizes.routes = 10;
    rq_read_mixture_decoder(config, a, sizes,
                            rq_read_size(config, "decoder_sparse_step", 1, SIZE_MAX),
                            rq_config_get(config->json, "mlp_only_layers"));
    a->mixture.renormalize = rq_read_flag(config, "norm_topk_prob", true);
    a->mixture.shared_gate = true;
    a->mixture.shared_width =
        rq_read_size(config, "shared_expert_intermediate_size", 512, RQ_MAX_WIDTH);
    read_blocks(config, a);
}

static void read_arithmetic(rq_config_reader *config, rq_architecture *a) {
    rq_read_scales(config, a, 1e-6);
    rq_read_only_rope(config, a, (rq_usual_rope){10000, .share = 0.25});
}

static const char *obstacle(const rq_architecture *a) {
    return a->delta.key_dim != a->delta.value_dim
               ? "a delta net whose keys and values differ in size"
               : NULL;
}

static const rq_gguf_key keys[] = {
    {"ssm.conv_kernel", "linear_conv_kernel_dim"},
    {"ssm.state_size", "linear_key_head_dim"},
    {"ssm.group_count", "linear_num_key_heads"},
    {"ssm.time_step_rank", "linear_num_value_heads"},
    {"nextn_predict_layers", "mtp_num_hidden_layers"},
    {0},
};

enum { CHANGES = RQ_GGUF_TILED | RQ_GGUF_PLUS_ONE | RQ_GGUF_NEGATED_EXP | RQ_GGUF_SQUEEZED };

static const rq_traits traits = {
    .mlx_shifts_norms = true,
    .mlx = {RQ_MLX_AS_RUN, .needs_wrapper = true},
};

const rq_family rq_qwen3_5 = {
    .model_type = "qwen3_5_text",
    .wrapper = "qwen3_5",
    .model_class = "Qwen3_5ForCausalLM",
    .other_classes = {"Qwen3_5ForConditionalGeneration"},
    .base_class = "Qwen3_5*Model",
    .naming = &naming,
    .activation_key = "hidden_act",
    .read_structure = read_dense,
    .read_arithmetic = read_arithmetic,
    .gguf = {"qwen35", .changes = CHANGES, .rope_axes = true, .obstacle = obstacle, .keys = keys},
    .traits = &traits,
};

const rq_family rq_qwen3_5_moe = {
    .model_type = "qwen3_5_moe_text",
    .wrapper = "qwen3_5_moe",
    .synonym = "fish_omni_text", /* Drama 3's */
    .model_class = "Qwen3_5MoeForCausalLM",
    .other_classes = {"Qwen3_5MoeForConditionalGeneration", "FishOmniModel"},
    .base_class = "Qwen3_5Moe*Model",
    .naming = &naming,
    .activation_key = "hidden_act",
    .read_structure = read_mixture,
    .read_arithmetic = read_arithmetic,
    .gguf = {"qwen35moe", .changes = CHANGES, .rope_axes = true, .obstacle = obstacle,
             .keys = keys},
    .traits = &traits,
};

static const rq_traits next_traits = {.mlx_shifts_norms = true};

const rq_family rq_qwen3_next = {
    .model_type = "qwen3_next",
    .model_class = "Qwen3NextForCausalLM",
    .base_class = "Qwen3NextModel",
    .naming = &next_naming,
    .activation_key = "hidden_act",
    .read_structure = read_next,
    .read_arithmetic = read_arithmetic,
    .gguf = {"qwen3next", .changes = CHANGES & ~RQ_GGUF_TILED, .obstacle = obstacle, .keys = keys},
    .traits = &next_traits,
};
