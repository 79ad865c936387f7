/* Mistral is Llama without biases, and may have a window in every layer. Mixtral adds experts. */
#include "model/families/decoder.h"
#include "model/families/others/traits.h"

static void read_structure(rq_config_reader *config, rq_architecture *a) {
    rq_read_decoder(config, a, (rq_usual_sizes){.kv_heads = 8, .max_context = 131072});
}

static void read_arithmetic(rq_config_reader *config, rq_architecture *a) {
    rq_read_decoder_arithmetic(config, a);
    const uint32_t window = rq_read_window(config, 4096);
    /* With layer_types, transformers takes it for a Ministral, which follows them. */
    bool sliding[RQ_MAX_LAYERS];
    for (size_t i = 0; i < a->layers; i++)
        sliding[i] = true;
    rq_slide_layers(config, a, window, sliding);
}

static const rq_traits traits = {
    .ignores_tokenizer_class = true,
    .mlx = {RQ_MLX_AS_RUN, .may_be_inner = true},
};

/* Its GGUFs are Llama's, and are read as that. */
const rq_family rq_mistral = {
    .model_type = "mistral",
    .model_class = "MistralForCausalLM",
    .base_class = "MistralModel",
    .naming = &rq_decoder_naming,
    .activation_key = "hidden_act",
    .read_structure = read_structure,
    .read_arithmetic = read_arithmetic,
    .gguf = {"llama", .changes = RQ_GGUF_PAIRS, .llama3_rope = true},
    .traits = &traits,
};

static void read_mixtral_structure(rq_config_reader *config, rq_architecture *a) {
    rq_read_all_mixtures(
        config, a,
        (rq_usual_sizes){.kv_heads = 8, .max_context = 131072, .experts = 8, .routes = 2});
}

static void read_mixtral_arithmetic(rq_config_reader *config, rq_architecture *a) {
    rq_read_scales(config, a, 1e-5);
    rq_read_only_rope(config, a, (rq_usual_rope){.theta = 1e6});
    const uint32_t window = rq_read_window(config, 0);
    for (size_t i = 0; i < a->layers; i++)
        a->kinds[i].window = window;
}

static const rq_gguf_key mixtral_keys[] = {RQ_ALL_MIXTURES_KEYS, {0}};

static const rq_traits mixtral_traits = {
    .experts = RQ_EXPERTS_NUMBERED,
    .has_sparse_moe_block = true,
    .ignores_tokenizer_class = true,
    .mlx = {RQ_MLX_AS_STORED},
};

const rq_family rq_mixtral = {
    .model_type = "mixtral",
    .model_class = "MixtralForCausalLM",
    .base_class = "MixtralModel",
    .naming = &rq_decoder_naming,
    .activation_key = "hidden_act",
    .read_structure = read_mixtral_structure,
    .read_arithmetic = read_mixtral_arithmetic,
    .gguf = {"llama", .telling_key = "expert_count", .changes = RQ_GGUF_PAIRS, .llama3_rope = true,
             .entries = rq_all_mixtures_entries, .keys = mixtral_keys},
    .traits = &mixtral_traits,
};
