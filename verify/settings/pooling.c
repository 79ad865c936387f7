/* How sentence-transformers makes one embedding of a text. */
#include <string.h>

#include "verify/settings/comparison.h"

#define MODULES "modules.json"

/* Each mode's name, and the flag that older files have for it. */
static const char *const modes[][2] = {
    {"cls", "pooling_mode_cls_token"},
    {"max", "pooling_mode_max_tokens"},
    {"mean", "pooling_mode_mean_tokens"},
    {"mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"},
    {"weightedmean", "pooling_mode_weightedmean_tokens"},
    {"lasttoken", "pooling_mode_lasttoken"},
};

static bool describe_modes(const rq_compared *side, const char *folder, rq_json_builder *json,
                           rq_arena *arena, rq_error *error) {
    const char *name = rq_path_join(arena, folder, "config.json", error);
    cJSON *config;
    if (!name || !rq_side_json(&side->files, name, false, &config, error))
        return false;
    const cJSON *named = rq_json_get(config, "pooling_mode");
    if (cJSON_IsArray(named)) {
        rq_describe_as(json, json->root, "pooling_mode", named);
    } else {
        cJSON *list = rq_json_add_array(json, json->root, "pooling_mode");
        for (size_t i = 0; i < RQ_COUNT(modes); i++)
            if (named ? rq_json_string_is(config, "pooling_mode", modes[i][0])
                      : cJSON_IsTrue(rq_json_get(config, modes[i][1])))
                rq_json_add_string(json, list, NULL, modes[i][0]);
    }
    rq_json_add_bool(json, json->root, "include_prompt",
                     !cJSON_IsFalse(rq_json_get(config, "include_prompt")));
    cJSON_Delete(config);
    return true;
}

/* A module's class has moved between packages, and llama.cpp leaves normalizing to its options. */
static bool describe(rq_comparison *comparison, const rq_compared *side, rq_json_builder *json,
                     rq_error *error) {
    rq_arena *arena = &comparison->arena;
    rq_side_file file;
    if (!rq_side_read(&side->files, MODULES, RQ_MAX_JSON_BYTES, arena, &file, error))
        return false;
    if (!file.data || !rq_names_contain(&side->checkpoint->side_files, MODULES))
        return true;
    cJSON *modules = rq_json_parse_array(file.data, file.size, file.path, error);
    cJSON *list = rq_json_add_array(json, json->root, "the list of modules");
    bool ok = modules;
    for (const cJSON *module = ok ? modules->child : NULL; ok && module; module = module->next) {
        const char *type = rq_json_string(module, "type"), *folder = rq_json_string(module, "path");
        const char *class = !type ? "" : strrchr(type, '.') ? strrchr(type, '.') + 1 : type;
        if (!comparison->across_gguf || strcmp(class, "Normalize") != 0)
            rq_json_add_string(json, list, NULL, class);
        if (strcmp(class, "Pooling") == 0 && folder)
            ok = describe_modes(side, folder, json, arena, error);
    }
    cJSON_Delete(modules);
    return ok;
}

bool rq_compare_pooling(rq_comparison *comparison, rq_error *error) {
    return rq_compare_descriptions(comparison, &(rq_json_rules){.check = "pooling"}, describe,
                                   error);
}
