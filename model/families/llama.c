/* Llama, and the many models that are one, such as SmolLM2. */
#include "model/families/decoder.h"
#include "model/families/others/traits.h"

static void read_structure(rq_config_reader *config, rq_architecture *a) {
    rq_read_decoder(config, a, (rq_usual_sizes){.max_context = 2048});
    a->qkv_bias = a->output_bias = rq_read_flag(config, "attention_bias", false);
    a->feed_forward_bias = rq_read_flag(config, "mlp_bias", false);
}

static const rq_traits traits = {.mlx = {RQ_MLX_AS_RUN, .may_be_inner = true}};

const rq_family rq_llama = {
    .model_type = "llama",
    .tried = "SmolLM2",
    .model_class = "LlamaForCausalLM",
    .other_classes = {"L[Ll]a[Mm][Aa]ForCausalLM"},
    .base_class = "LlamaModel",
    .naming = &rq_decoder_naming,
    .activation_key = "hidden_act",
    .read_structure = read_structure,
    .read_arithmetic = rq_read_decoder_arithmetic,
    .gguf = {"llama", .changes = RQ_GGUF_PAIRS, .output_bias = true, .llama3_rope = true},
    .traits = &traits,
};
