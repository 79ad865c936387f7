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

/* What newer versions write out, and older ones take for granted. */
static const char defaults[] =
    "{\"model_type\":\"SentenceTransformer\",\"similarity_fn_name\":\"cosine\","
    "\"do_lower_case\":false,\"transformer_task\":\"feature-extraction\","
    "\"module_output_name\":\"token_embeddings\",\"modality_config\":"
    "{\"text\":{\"method\":\"forward\",\"method_output_name\":\"last_hidden_state\"}}}";

/* An empty prompt is none. */
static void describe_stated(rq_json_builder *json, cJSON *parent, const cJSON *settings) {
    for (const cJSON *item = settings ? settings->child : NULL; item; item = item->next)
        if (strcmp(item->string, "prompts") == 0 && cJSON_IsObject(item))
            describe_stated(json, rq_json_add_object(json, parent, item->string), item);
        else if (*item->string != '_' && !cJSON_IsNull(item) &&
                 !(cJSON_IsString(item) && !*item->valuestring))
            rq_describe_as(json, parent, item->string, item);
}

/* Newer versions keep max_seq_length as the tokenizer's model_max_length. */
static bool describe_settings(const rq_compared *side, rq_json_builder *json, rq_error *error) {
    static const char *const files[] = {"sentence_bert_config.json",
                                        "config_sentence_transformers.json"};
    cJSON *settings = rq_json_parse(defaults, sizeof defaults - 1, "defaults", error);
    describe_stated(json, json->root, settings);
    cJSON_Delete(settings);
    if (!settings || !rq_side_json(&side->files, "tokenizer_config.json", false, &settings, error))
        return false;
    rq_describe_as(json, json->root, "max_seq_length", rq_json_get(settings, "model_max_length"));
    cJSON_Delete(settings);
    for (size_t i = 0; i < RQ_COUNT(files); i++) {
        if (!rq_side_json(&side->files, files[i], false, &settings, error))
            return false;
        describe_stated(json, json->root, settings);
        cJSON_Delete(settings);
    }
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
    bool ok = modules && (comparison->across_gguf || describe_settings(side, json, error));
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
