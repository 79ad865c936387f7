/* Qwen2 has biases in its query, key and value. Qwen3 has a norm for each head instead. */
#include "model/config.h"
#include "model/families/decoder.h"
#include "model/families/others/traits.h"

static uint32_t read_window(rq_config_reader *config) {
    return rq_read_flag(config, "use_sliding_window", false) ? rq_read_window(config, 4096) : 0;
}

static void read_dense_arithmetic(rq_config_reader *config, rq_architecture *a) {
    rq_read_decoder_arithmetic(config, a);
    const uint32_t window = read_window(config);
    if (!window)
        return;
    uint64_t full_layers = 28;
    const cJSON *stated = rq_config_get(config->json, "max_window_layers");
    if (stated && !rq_json_uint(stated, &full_layers))
        rq_refuse(config, "max_window_layers must be a whole number");
    bool sliding[RQ_MAX_LAYERS];
    for (size_t i = 0; i < a->layers; i++)
        sliding[i] = i >= full_layers;
    rq_slide_layers(config, a, window, sliding);
}

static void read_qwen2(rq_config_reader *config, rq_architecture *a) {
    rq_read_decoder(config, a, (rq_usual_sizes){.max_context = 32768});
    a->qkv_bias = true;
}

static const char *qwen2_obstacle(const rq_architecture *a) {
    return a->heads * a->head_dim != a->hidden ? "a Qwen2 whose heads do not add up to hidden_size"
                                               : NULL;
}

static const rq_traits qwen2_traits = {.mlx = {RQ_MLX_AS_RUN, .ignores_head_dim = true}};

const rq_family rq_qwen2 = {
    .model_type = "qwen2",
    .model_class = "Qwen2ForCausalLM",
    .base_class = "Qwen2Model",
    .naming = &rq_decoder_naming,
    .activation_key = "hidden_act",
    .read_structure = read_qwen2,
    .read_arithmetic = read_dense_arithmetic,
    .gguf = {"qwen2", .obstacle = qwen2_obstacle},
    .traits = &qwen2_traits,
};

static void read_qwen3_attention(rq_config_reader *config, rq_architecture *a) {
    a->head_norms = true;
    a->qkv_bias = a->output_bias = rq_read_flag(config, "attention_bias", false);
}

static void read_qwen3(rq_config_reader *config, rq_architecture *a) {
    rq_read_decoder(config, a, (rq_usual_sizes){.head_dim = 128, .max_context = 32768});
    read_qwen3_attention(config, a);
}

static const rq_traits qwen3_traits = {.mlx = {RQ_MLX_AS_RUN, .ignores_attention_bias = true}};

const rq_family rq_qwen3 = {
    .model_type = "qwen3",
    .model_class = "Qwen3ForCausalLM",
    .base_class = "Qwen3Model",
    .naming = &rq_decoder_naming,
    .activation_key = "hidden_act",
    .read_structure = read_qwen3,
    .read_arithmetic = read_dense_arithmetic,
    .gguf = {"qwen3"},
    .traits = &qwen3_traits,
};

static void read_qwen3_moe(rq_config_reader *config, rq_architecture *a) {
    rq_read_mixture_decoder(config, a, (rq_usual_sizes){.max_context = 32768, .routes = 8},
                            rq_read_size(config, "decoder_sparse_step", 1, SIZE_MAX),
                            rq_config_get(config->json, "mlp_only_layers"));
    a->mixture.renormalize = rq_read_flag(config, "norm_topk_prob", false);
    read_qwen3_attention(config, a);
}

static void read_moe_arithmetic(rq_config_reader *config, rq_architecture *a) {
    rq_read_decoder_arithmetic(config, a);
    const uint32_t window = read_window(config);
    for (size_t i = 0; i < a->layers; i++)
        a->kinds[i].window = window;
}

static const rq_traits moe_traits = {
    .mlx = {RQ_MLX_AS_RUN, .ignores_rope_scaling = true, .ignores_attention_bias = true},
};

const rq_family rq_qwen3_moe = {
    .model_type = "qwen3_moe",
    .model_class = "Qwen3MoeForCausalLM",
    .base_class = "Qwen3MoeModel",
    .naming = &rq_decoder_naming,
    .activation_key = "hidden_act",
    .read_structure = read_qwen3_moe,
    .read_arithmetic = read_moe_arithmetic,
    .gguf = {"qwen3moe"},
    .traits = &moe_traits,
};
