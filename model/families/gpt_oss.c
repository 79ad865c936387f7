/* gpt-oss has a sink in each head's softmax, a window in every other layer, and experts with biases
 * and a clamped gate. */
#include "model/families/decoder.h"
#include "model/families/others/traits.h"

/* clang-format off */
static const rq_naming naming = {
    .prefix = "model.",
    .layers = "layers.",
    .alternates = true,
    .modules = {
        [RQ_SINKS]                = {"self_attn.sinks",               "attn_sinks.weight"},
        [RQ_FEED_FORWARD_NORM]    = {"post_attention_layernorm",      "post_attention_norm"},
        [RQ_ROUTER]               = {"mlp.router",                    "ffn_gate_inp"},
        [RQ_EXPERTS_GATE_UP]      = {"mlp.experts.gate_up_proj",      "ffn_gate_up_exps",      RQ_GGUF_PARTED},
        [RQ_EXPERTS_GATE_UP_BIAS] = {"mlp.experts.gate_up_proj_bias", "ffn_gate_up_exps.bias", RQ_GGUF_PARTED},
        [RQ_EXPERTS_DOWN_BIAS]    = {"mlp.experts.down_proj_bias",    "ffn_down_exps.bias"},
    },
    .base = &rq_decoder_naming,
};
/* clang-format on */

enum { PERIOD = 2 };

/* llama.cpp has no others. */
static const float usual_limit = 7, usual_alpha = 1.702f;

static void read_structure(rq_config_reader *config, rq_architecture *a) {
    rq_read_all_mixtures(config, a,
                         (rq_usual_sizes){.intermediate = 2880,
                                          .kv_heads = 8,
                                          .head_dim = 64,
                                          .max_context = 131072,
                                          .experts = 128,
                                          .routes = 4});
    a->sinks = a->mixture.biased = true;
    a->qkv_bias = a->output_bias = rq_read_flag(config, "attention_bias", true);
}

static void read_arithmetic(rq_config_reader *config, rq_architecture *a) {
    bool sliding[RQ_MAX_LAYERS];
    for (size_t i = 0; i < a->layers; i++)
        sliding[i] = (i + 1) % PERIOD;
    rq_slide_layers(config, a, rq_read_window(config, 128), sliding);
    rq_read_scales(config, a, 1e-5);
    rq_read_only_rope(config, a, (rq_usual_rope){.theta = 150000});
    if (!a->ropes[0].settings) /* transformers would assume the published models' YaRN */
        rq_refuse(config, "it has neither rope_parameters nor rope_scaling");
    a->swiglu_limit = (float)rq_read_positive(config, "swiglu_limit", usual_limit);
    a->swiglu_alpha = (float)rq_read_positive(config, "swiglu_alpha", usual_alpha);
}

static const char *obstacle(const rq_architecture *a) {
    if (a->swiglu_limit != usual_limit || a->swiglu_alpha != usual_alpha)
        return "a gpt-oss with another swiglu_limit than 7, or swiglu_alpha than 1.702";
    if (!a->output_bias)
        return "a gpt-oss without attention_bias";
    return rq_sliding_window(a) ? NULL : "a gpt-oss without sliding layers";
}

static const rq_gguf_key keys[] = {
    {"expert_count", "num_local_experts"},
    {"feed_forward_length", NULL},
    {"expert_feed_forward_length", "intermediate_size"},
    {"attention.sliding_window", "sliding_window"},
    {0},
};

static void complete_config(rq_json_builder *config, const rq_gguf_facts *facts) {
    (void)facts;
    if (!rq_json_get(config->root, "rope_scaling"))
        rq_json_add_string(config, rq_json_add_object(config, config->root, "rope_scaling"),
                           "rope_type", "default");
}

static const rq_traits traits = {.foreign_names = RQ_PATTERNS("*.experts.*gate_proj.weight")};

const rq_family rq_gpt_oss = {
    .model_type = "gpt_oss",
    .model_class = "GptOssForCausalLM",
    .base_class = "GptOssModel",
    .naming = &naming,
    .activation_key = "hidden_act",
    .read_structure = read_structure,
    .read_arithmetic = read_arithmetic,
    .gguf = {"gpt-oss", .output_bias = true, .needs_own_head = true, .window_period = PERIOD,
             .obstacle = obstacle, .states_yarn_ramp = true, .entries = rq_all_mixtures_entries,
             .keys = keys, .complete_config = complete_config},
    .traits = &traits,
};
