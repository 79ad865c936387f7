/* The settings of a family whose tensors go to mlx-lm as transformers stores them. */
#include <string.h>

#include "convert/export/mlx.h"
#include "model/config.h"
#include "model/rope.h"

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
static const char *obstacle(const rq_mlx_family *family, const cJSON *config) {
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

static void add_sizes(rq_config_edit *edit, const rq_mlx_family *family, const cJSON *config) {
    const cJSON *types = rq_config_get(config, "layer_types");
    if (family->required_key)
        rq_mlx_default(edit, edit->language, family->required_key, family->derive(config));
    if (family->slides_regularly && types)
        rq_json_add_uint(&edit->json, edit->language,
                         rq_config_clear(edit->language, "sliding_window_pattern"),
                         window_pattern(types));
    if (edit->language != edit->json.root)
        copy_item(edit, edit->json.root, "vocab_size", rq_json_get(edit->language, "vocab_size"));
}

bool rq_mlx_adapt_settings(rq_config_edit *edit, const rq_export_plan *plan,
                           const rq_mlx_family *family, rq_error *error) {
    const rq_checkpoint *source = plan->source;
    if (obstacle(family, source->config))
        return rq_fail(error, "%s: mlx-lm does not run %s; " RQ_OTHER_TARGETS, source->path,
                       obstacle(family, source->config));
    spread_rope(edit);
    add_sizes(edit, family, source->config);
    return true;
}
