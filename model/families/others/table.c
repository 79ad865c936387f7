/* The traits of the families that we only convert. tests/convert/export/test_export_families.py
 * and tests/model/test_architectures.py try each against transformers and mlx-lm. */
#include "model/families/others/table.h"

#include "model/config.h"

static double number(const cJSON *config, const char *key) {
    return cJSON_GetNumberValue(rq_config_get(config, key));
}

static double four_times_hidden(const cJSON *config) {
    return 4 * number(config, "n_embd");
}

static double expanded_hidden(const cJSON *config) {
    return number(config, "expand") * number(config, "hidden_size");
}

static const rq_compressed_family refused = {.is_refused = true};
static const rq_compressed_family one_scheme = {.has_one_scheme = true};
static const rq_compressed_family float_experts = {.floats = "*.experts.*"};
static const rq_compressed_family float_outputs = {.floats = "*.out_proj.weight"};

#define TYPES RQ_PATTERNS
#define SCALED .scalings = {"linear", "yarn"}

/* clang-format off */
const rq_traits_row rq_traits_table[] = {
    {RQ_PATTERNS("falcon"), {.has_lean_mix = true}},
    /* Families of which only mlx-lm's code needs telling. */
    {TYPES("cohere", "ernie4_5", "gemma", "helium", "hunyuan_v1_dense", "internlm3",
           "iquestcoder", "nemotron", "phi", "qwen2_moe", "stablelm", "starcoder2"),
     {.mlx = {RQ_MLX_AS_STORED}}},
    {TYPES("deepseek_v32", "glm4_moe_lite", "ministral3", "olmoe", "seed_oss", "smollm3"),
     {.mlx = {RQ_MLX_AS_STORED, SCALED}}},
    {TYPES("afmoe", "dots1"), {.mlx = {RQ_MLX_AS_STORED, SCALED, .slides = true}}},
    {TYPES("cohere2"), {.mlx = {RQ_MLX_AS_STORED, .slides = true, .slides_regularly = true}}},
    {TYPES("llava", "mistral3"), {.mlx = {RQ_MLX_AS_INNER}}},

    /* GPT-2's kin. */
    {TYPES("gpt-sw3", "imagegpt", "openai-gpt"), {.has_conv1d = true}},
    {TYPES("gpt_bigcode"),
     {.mlx = {RQ_MLX_AS_STORED, .required_key = "n_inner", .derive = four_times_hidden},
      .compressed = &(const rq_compressed_family){.floats = "*.c_proj.weight"}}},
    {TYPES("gpt_neox"), {.foreign_names = RQ_PATTERNS("model.h.*")}},
    {TYPES("gptj"), {.foreign_names = RQ_PATTERNS("model.h.*"), .mlx = {RQ_MLX_AS_STORED}}},

    /* State spaces. */
    {TYPES("falcon_mamba", "mamba"), {.mlx = {RQ_MLX_AS_STORED}, .compressed = &float_outputs}},
    {TYPES("mamba2"),
     {.mlx = {RQ_MLX_AS_STORED, .required_key = "intermediate_size", .derive = expanded_hidden},
      .compressed = &float_outputs}},

    /* Mixtures of experts. */
    {TYPES("dbrx"),
     {.inputs_first = RQ_PATTERNS("*.experts.mlp.w2"),
      .foreign_names = RQ_PATTERNS("*.experts.0.v1.weight"), .mlx = {RQ_MLX_AS_STORED}}},
    {TYPES("ergo"),
     {.inputs_first = RQ_PATTERNS("*.feed_forward.up_proj", "*.feed_forward.down_proj",
                                  "*.feed_forward.shared_*_proj"),
      .compressed = &refused}},
    {TYPES("granitemoehybrid"),
     {.foreign_names = RQ_PATTERNS("*.experts.*gate_proj.weight", "*.mlp.gate_proj.weight")}},
    {TYPES("granitemoe*"), {.foreign_names = RQ_PATTERNS("*.experts.*gate_proj.weight")}},
    {TYPES("hy_v4*"),
     {.experts = RQ_EXPERTS_FUSED,
      .compressed = &(const rq_compressed_family){.floats = "*.experts.*", .has_one_scheme = true}}},
    {TYPES("inkling2*", "inkling_mm_model", "lara_mini", "minimax_m3_vl"),
     {.experts = RQ_EXPERTS_FUSED, .compressed = &refused}},
    {TYPES("inkling_text", "minimax_m3_vl_text", "mistral4", "qwen3_vl_moe*", "zaya"),
     {.experts = RQ_EXPERTS_FUSED, .compressed = &float_experts}},
    {TYPES("inkling*", "minimax_m3*"), {.experts = RQ_EXPERTS_FUSED}},
    {TYPES("kimi_linear"),
     {.foreign_names = RQ_PATTERNS("*.mlp.experts.*.gate_proj.weight"), .compressed = &refused}},
    {TYPES("laguna"),
     {.foreign_names = RQ_PATTERNS("*.mlp.gate.proj.weight"),
      .mlx = {RQ_MLX_AS_STORED, SCALED, .slides = true}, .compressed = &one_scheme}},
    {TYPES("lfm2_moe"),
     {.experts = RQ_EXPERTS_NUMBERED,
      .foreign_names = RQ_PATTERNS("*.feed_forward.gate_proj.weight")}},
    {TYPES("llama4*"),
     {.foreign_names = RQ_PATTERNS("*.experts.*gate_proj.weight"), .peft_turns_stacks = true,
      .compressed = &refused}},
    {TYPES("minimax", "minimax_m2", "phimoe"),
     {.experts = RQ_EXPERTS_NUMBERED, .has_sparse_moe_block = true}},
    {TYPES("muse_spark*"),
     {.experts = RQ_EXPERTS_FUSED, .foreign_names = RQ_PATTERNS("*.add_attn_alpha"),
      .compressed = &float_experts}},
    {TYPES("nemotron_h"),
     {.foreign_names = RQ_PATTERNS("*.experts.fc1.weight"), .compressed = &one_scheme}},

    /* Multimodal models. */
    {TYPES("dots3_note", "ernie4_5_vl_moe", "step3p7"), {.is_flat = true, .compressed = &refused}},
    {TYPES("*_assistant", "*_thinker", "deepseek_ocr2", "diffusion_gemma", "hunyuan_vl", "hy_v4_vl",
           "llava_onevision1_5", "paddleocr_vl", "pp_formulanet", "qwen2_5_vl", "qwen2_vl",
           "unlimited_ocr"),
     {.is_flat = true}},

    /* The rest. */
    {TYPES("ministral*", "mistral?*", "phi3", "phimoe", "olmo[23]", "glm", "glm4", "glm4_moe",
           "granite", "granitemoe*"),
     {.ignores_tokenizer_class = true}},
    {TYPES("nanochat"), {.compressed = &(const rq_compressed_family){.floats = "*.o_proj.weight"}}},
    {TYPES("cosmos3_*", "dory", "exaone", "hy_v3", "lfm3*", "minicpm5_moe",
           "vision-encoder-decoder"),
     {.compressed = &one_scheme}},
    {TYPES("axk2", "bailing_hybrid", "blt", "deepseek_v4", "falcon", "glm5_next", "hrm_text",
           "kosmos-2", "longt5", "modernbert*", "mt5", "nemo_speechlm", "olmo_hybrid", "ovis2_5",
           "param2moe", "pi0", "pi05", "recurrent_gemma", "rwkv", "sarvam_moe", "shieldgemma2",
           "switch_transformers", "t5", "t5gemma2", "udop", "umt5", "xlstm"),
     {.compressed = &refused}},
    {0},
};
/* clang-format on */
