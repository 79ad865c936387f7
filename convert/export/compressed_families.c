/* What transformers cannot load with codes. It draws new values for some modules' weights before
 * it loads them, fuses or splits others as it loads, and matches a config's names only after it
 * has renamed the modules. tests/convert/export/test_export_families.py tries every family. */
#include <fnmatch.h>
#include <string.h>

#include "convert/export/compressed.h"
#include "formats/names.h"
#include "model/config.h"

/* clang-format off */
static const rq_compressed_family families[] = {
    {{"mamba", "mamba2", "falcon_mamba"}, .floats = "*.out_proj.weight"},
    {{"gpt_bigcode"}, .floats = "*.c_proj.weight"},
    {{"nanochat"}, .floats = "*.o_proj.weight"},
    {{"hy_v4*"}, .floats = "*.experts.*", .has_one_scheme = true},
    {{"cosmos3_*", "dory", "exaone", "hy_v3", "laguna", "lfm3*", "minicpm5_moe", "nemotron_h",
      "vision-encoder-decoder"},
     .has_one_scheme = true},
    {{"inkling_text", "minimax_m3_vl_text", "mistral4", "muse_spark*", "qwen3_vl_moe*", "zaya"},
     .floats = "*.experts.*"},
    {{"axk2", "bailing_hybrid", "blt", "deepseek_v4", "dots3_note", "ergo", "ernie4_5_vl_moe",
      "falcon", "glm5_next", "hrm_text", "inkling2*", "inkling_mm_model", "kimi_linear", "kosmos-2",
      "lara_mini", "llama4*", "longt5", "minimax_m3_vl", "modernbert*", "mt5", "nemo_speechlm",
      "olmo_hybrid", "ovis2_5", "param2moe", "pi0", "pi05", "recurrent_gemma", "rwkv", "sarvam_moe",
      "shieldgemma2", "step3p7", "switch_transformers", "t5", "t5gemma2", "udop", "umt5", "xlstm"},
     .is_refused = true},
};
/* clang-format on */

static const rq_compressed_family *find(const char *name) {
    for (size_t i = 0; name && i < RQ_COUNT(families); i++)
        if (rq_matches_any(name, families[i].names))
            return &families[i];
    return NULL;
}

/* A wrapper that has no row of its own takes its language model's. */
const rq_compressed_family *rq_compressed_family_of(const cJSON *config) {
    static const rq_compressed_family usual = {.floats = NULL};
    const rq_compressed_family *family = find(rq_json_string(config, "model_type"));
    family = family ? family : find(rq_config_architecture(config));
    return family ? family : &usual;
}

const char *rq_after_language_prefix(const char *name) {
    static const char *const prefixes[] = {"model.", "language_model.", "text_model.", "llm.",
                                           "backbone."};
    for (size_t i = 0; i < RQ_COUNT(prefixes); i++)
        if (rq_starts_with(name, prefixes[i]))
            return rq_after_language_prefix(name + strlen(prefixes[i]));
    return name;
}

bool rq_has_towers(const rq_checkpoint *source) {
    return rq_json_get(source->config, "text_config") ||
           rq_json_get(source->config, "vision_config");
}

bool rq_is_in_layer(const rq_checkpoint *source, const rq_tensor *tensor) {
    if (!rq_has_towers(
            source)) /* the pattern rules out a numbered module, as in lm_heads.0.weight */
        return rq_layer_of(tensor->name, true) >= 0 && fnmatch("*[0-9].*.*", tensor->name, 0) == 0;
    const char *rest = rq_after_language_prefix(tensor->name);
    return rest != tensor->name && rq_starts_with(rest, "layers.");
}
