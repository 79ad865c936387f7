/* Phi-3 and Phi-4 are Llamas with fused projections, whose long contexts use LongRoPE. */
#include "model/families/decoder.h"
#include "model/families/others/traits.h"

/* clang-format off */
static const rq_naming naming = {
    .prefix = "model.",
    .layers = "layers.",
    .modules = {
        [RQ_QUERY_KEY_VALUE] = {"self_attn.qkv_proj", "attn_qkv"},
        [RQ_GATE_UP]         = {"mlp.gate_up_proj",   "ffn_up"},
    },
    .base = &rq_decoder_naming,
};
/* clang-format on */

static void read_structure(rq_config_reader *config, rq_architecture *a) {
    rq_read_decoder(config, a, (rq_usual_sizes){.max_context = 4096});
}

static void read_arithmetic(rq_config_reader *config, rq_architecture *a) {
    rq_read_scales(config, a, 1e-5);
    rq_read_only_rope(
        config, a,
        (rq_usual_rope){10000, .share = 1, .original_context = 4096, .yarn_is_longrope = true});
    const uint32_t window = rq_read_window(config, 0);
    for (size_t i = 0; i < a->layers; i++)
        a->kinds[i].window = window;
}

static const char *obstacle(const rq_architecture *a) {
    return a->heads * a->head_dim != a->hidden ? "a Phi-3 whose heads do not add up to hidden_size"
                                               : NULL;
}

/* llama.cpp does not follow the window, but some of its versions need the key. */
static rq_gguf_entries entries(rq_config_reader *config, const rq_architecture *a) {
    (void)config;
    return (rq_gguf_entries){{{"attention.sliding_window", .value = (double)rq_sliding_window(a)}}};
}

static void complete_config(rq_json_builder *config, const rq_gguf_facts *facts) {
    const double window = rq_gguf_fact(facts, "attention.sliding_window");
    if (window > 0)
        rq_config_put(config, "sliding_window", window);
    rq_config_rule_out_usual_tokens(config);
}

static const rq_traits traits = {.mlx = {RQ_MLX_AS_STORED}};

const rq_family rq_phi3 = {
    .model_type = "phi3",
    .model_class = "Phi3ForCausalLM",
    .base_class = "Phi3Model",
    .naming = &naming,
    .activation_key = "hidden_act",
    .read_structure = read_structure,
    .read_arithmetic = read_arithmetic,
    .gguf = {"phi3", .longrope = true, .obstacle = obstacle, .entries = entries,
             .complete_config = complete_config},
    .traits = &traits,
};
