/* Families that we do not run. mlx-lm has its own code and its own keys for each, and takes a
 * default in silence for a key that it does not find. So only those pass that
 * tests/convert/export/test_export_families.py compares with transformers. */
#include <math.h>
#include <string.h>

#include "convert/export/mlx.h"
#include "model/config.h"
#include "model/rope.h"

/* clang-format off */
static const struct family {
    const char *names[20];
    const char *scalings[4]; /* the rope types that mlx-lm follows, besides the default */
    bool slides;             /* it follows sliding_window */
    bool slides_regularly;   /* but it takes the layers that do from a pattern */
} families[] = {
    {{"afmoe", "dots1", "laguna"}, {"linear", "yarn"}, .slides = true},
    {{"gemma3", "gemma3_text"}, {"linear", "yarn"}, .slides = true, .slides_regularly = true},
    {{"deepseek_v3", "deepseek_v32", "glm4_moe_lite", "granite", "granitemoe", "ministral3",
      "olmo2", "olmoe", "seed_oss", "smollm3"},
     .scalings = {"linear", "yarn"}},
    {.names = {"cohere2"}, .slides = true, .slides_regularly = true},
    {{"olmo3"}, {"yarn"}, .slides = true},
    {.names = {"cohere", "dbrx", "ernie4_5", "falcon_mamba", "gemma", "gemma2", "glm4", "glm4_moe",
               "gptj", "helium", "hunyuan_v1_dense", "internlm3", "mamba", "mixtral", "nemotron",
               "phi", "phi3", "qwen2_moe", "stablelm", "starcoder2"}},
    {.names = {"gpt_bigcode", "iquestcoder", "mamba2"}},
};
/* clang-format on */

static const struct family *find_family(const char *name) {
    for (size_t i = 0; i < RQ_COUNT(families); i++)
        if (rq_matches_any(name, families[i].names))
            return &families[i];
    return NULL;
}

static double number(const cJSON *config, const char *key) {
    return cJSON_GetNumberValue(rq_config_get(config, key));
}

/* Those of the layers with full attention, where there are two kinds. */
static const cJSON *rope_of(const cJSON *config) {
    const cJSON *rope = rq_rope_settings(config), *full = rq_json_get(rope, "full_attention");
    return full ? full : rope;
}

static bool has_window(const cJSON *config) {
    const double window = number(config, "sliding_window");
    return window > 0 && !(window >= number(config, "max_position_embeddings")) &&
           !cJSON_IsFalse(rq_config_get(config, "use_sliding_window"));
}

/* Every how many layers there is full attention, or 0 where that is not regular. */
static size_t window_pattern(const cJSON *types) {
    size_t pattern = 0, layer = 0;
    for (const cJSON *type = types->child; type; type = type->next) {
        const bool is_full =
            cJSON_IsString(type) && strcmp(type->valuestring, "full_attention") == 0;
        layer++;
        pattern = !pattern && is_full ? layer : pattern;
        if (pattern && is_full != (layer % pattern == 0))
            return 0;
    }
    return pattern;
}

/* What mlx-lm would run as another model, or NULL. */
static const char *obstacle(const struct family *family, const cJSON *config) {
    const char *scaling = rq_rope_type(rope_of(config));
    const cJSON *types = rq_config_get(config, "layer_types");
    const char *local = rq_rope_type(rq_json_get(rq_rope_settings(config), "sliding_attention"));
    if ((strcmp(scaling, "default") != 0 && !rq_matches_any(scaling, family->scalings)) ||
        strcmp(local, "default") != 0)
        return "this family with its rope scaling";
    if (rq_json_get(rope_of(config), "attention_factor") ||
        cJSON_IsFalse(rq_json_get(rope_of(config), "truncate")))
        return "this family with its rope's attention_factor or truncate";
    if (family->slides_regularly && types && !window_pattern(types))
        return "full attention at irregular intervals";
    return has_window(config) && !family->slides ? RQ_MLX_WINDOW : NULL;
}

/* Does nothing without an item. */
static cJSON *copy_item(rq_config_edit *edit, cJSON *object, const char *key, const cJSON *item) {
    if (!item)
        return NULL;
    cJSON *copy = cJSON_Duplicate(item, true);
    if (cJSON_AddItemToObject(object, rq_config_clear(object, key), copy))
        return copy;
    cJSON_Delete(copy);
    edit->json.failed = true;
    return NULL;
}

/* mlx-lm reads the keys that transformers had before it gathered them in rope_parameters. */
static void spread_rope(rq_config_edit *edit) {
    cJSON *language = edit->language;
    const cJSON *rope = rq_json_get(language, "rope_parameters");
    if (!rope || rq_json_get(language, "rope_scaling"))
        return;
    copy_item(edit, language, "rope_local_base_freq",
              rq_json_get(rq_json_get(rope, "sliding_attention"), "rope_theta"));
    rope = rope_of(language);
    copy_item(edit, language, "rope_theta", rq_json_get(rope, "rope_theta"));
    copy_item(edit, language, "partial_rotary_factor", rq_json_get(rope, "partial_rotary_factor"));
    if (strcmp(rq_rope_type(rope), "default") == 0) {
        rq_json_add_string(&edit->json, language, rq_config_clear(language, "rope_scaling"), NULL);
        return;
    }
    cJSON *scaling = copy_item(edit, language, "rope_scaling", rope);
    rq_json_add_string(&edit->json, scaling, rq_config_clear(scaling, "type"), rq_rope_type(rope));
}

static void add_sizes(rq_config_edit *edit, const struct family *family, const cJSON *config) {
    const double head_dim = number(config, "hidden_size") / number(config, "num_attention_heads");
    const cJSON *types = rq_config_get(config, "layer_types");
    const char *name = rq_json_string(config, "model_type");
    if (strcmp(name, "glm4_moe") == 0)
        rq_mlx_default(edit, edit->language, "head_dim", floor(head_dim));
    if (strcmp(name, "gpt_bigcode") == 0)
        rq_mlx_default(edit, edit->language, "n_inner", 4 * number(config, "n_embd"));
    if (strcmp(name, "mamba2") == 0)
        rq_mlx_default(edit, edit->language, "intermediate_size",
                       number(config, "expand") * number(config, "hidden_size"));
    if (family->slides_regularly && types)
        rq_json_add_uint(&edit->json, edit->language,
                         rq_config_clear(edit->language, "sliding_window_pattern"),
                         window_pattern(types));
    if (edit->language != edit->json.root)
        copy_item(edit, edit->json.root, "vocab_size", rq_json_get(edit->language, "vocab_size"));
}

bool rq_mlx_adapt_family(rq_config_edit *edit, const rq_shipment *shipment, rq_error *error) {
    const rq_checkpoint *source = shipment->source;
    const char *name = rq_json_string(source->config, "model_type");
    if (!name) /* bare tensors, which no engine takes for a model */
        return true;
    const struct family *family = find_family(name);
    if (!family)
        return rq_fail(error,
                       "%s: we cannot write a %s that mlx-lm is known to run; use --to hf, and "
                       "then mlx_lm.convert",
                       source->path, name);
    if (obstacle(family, source->config))
        return rq_fail(error, "%s: mlx-lm does not run %s; " RQ_OTHER_TARGETS, source->path,
                       obstacle(family, source->config));
    spread_rope(edit);
    add_sizes(edit, family, source->config);
    return true;
}
