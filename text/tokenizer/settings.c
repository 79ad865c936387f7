#include "text/tokenizer/settings.h"

#include <string.h>

#include "base/arith.h"
#include "base/text.h"

#define CONFIG "tokenizer_config.json"
#define MAP "special_tokens_map.json"
#define END_OF_TEXT "<|endoftext|>"

static const char *const usual_roles[] = {"bos_token", "eos_token", "unk_token",  "sep_token",
                                          "pad_token", "cls_token", "mask_token", NULL};

/* The tokens that a class gives those roles, where the files say nothing. */
static const struct {
    const char *name;
    const char *tokens[RQ_COUNT(usual_roles)];
} classes[] = {
    {"LlamaTokenizer", {"<s>", "</s>", "<unk>"}},
    {"GemmaTokenizer", {"<bos>", "<eos>", "<unk>", NULL, "<pad>", NULL, "<mask>"}},
    {"GPT2Tokenizer", {END_OF_TEXT, END_OF_TEXT, END_OF_TEXT}},
    {"Qwen2Tokenizer", {NULL, END_OF_TEXT, END_OF_TEXT, NULL, END_OF_TEXT}},
    {"Qwen3_5Tokenizer", {NULL, END_OF_TEXT, END_OF_TEXT, NULL, END_OF_TEXT}},
};

bool rq_tokenizer_is_class(const rq_tokenizer_settings *settings, const char *name) {
    return settings->class_name && strcmp(settings->class_name, name) == 0;
}

static bool read_class(rq_tokenizer_settings *settings, const rq_side_source *files,
                       rq_error *error) {
    static const char *const generic[] = {"PreTrainedTokenizer*", "TokenizersBackend", NULL};
    static const char *const always_generic[] = {"mistral*", "ministral*", "mixtral", NULL};
    const char *name = rq_json_string(settings->config, "tokenizer_class");
    if (!name || rq_matches_any(name, generic))
        return true;
    cJSON *model;
    if (!rq_side_json(files, "config.json", false, &model, error))
        return false;
    const char *family = rq_json_string(model, "model_type");
    const bool is_generic = family && rq_matches_any(family, always_generic);
    cJSON_Delete(model);
    const size_t length = strlen(name) - (rq_ends_with(name, "Fast") ? strlen("Fast") : 0);
    return is_generic || (settings->class_name =
                              rq_arena_printf(&settings->arena, error, "%.*s", (int)length, name));
}

static bool add(rq_tokenizer_settings *settings, rq_special_token token, rq_error *error) {
    if (!token.content || !*token.content)
        return true;
    settings->specials = rq_arena_grow(&settings->arena, settings->specials,
                                       settings->special_count, sizeof token, error);
    if (settings->specials)
        settings->specials[settings->special_count++] = token;
    return settings->specials;
}

/* A token is a string, or an object with a content. */
static bool add_item(rq_tokenizer_settings *settings, const char *role, const cJSON *item,
                     const char *file, rq_error *error) {
    const bool is_object = cJSON_IsObject(item);
    const char *content = cJSON_GetStringValue(is_object ? rq_json_get(item, "content") : item);
    return add(settings, (rq_special_token){role, content, is_object ? item : NULL, file}, error);
}

static const char *class_default(const rq_tokenizer_settings *settings, size_t role) {
    for (size_t i = 0; i < RQ_COUNT(classes); i++)
        if (rq_tokenizer_is_class(settings, classes[i].name))
            return classes[i].tokens[role];
    return NULL;
}

/* A null says that there is no such token, so it hides what comes after it. */
static bool add_usual_role(rq_tokenizer_settings *settings, size_t index, rq_error *error) {
    const char *role = usual_roles[index];
    if (cJSON_GetObjectItemCaseSensitive(settings->map, role))
        return add_item(settings, role, rq_json_get(settings->map, role), MAP, error);
    if (cJSON_GetObjectItemCaseSensitive(settings->config, role))
        return add_item(settings, role, rq_json_get(settings->config, role), CONFIG, error);
    return add(settings, (rq_special_token){role, class_default(settings, index), NULL, NULL},
               error);
}

static bool add_own_roles(rq_tokenizer_settings *settings, const cJSON *json, const char *file,
                          rq_error *error) {
    const cJSON *item, *extra = rq_json_get(json, "extra_special_tokens");
    cJSON_ArrayForEach(item, json) {
        if (rq_ends_with(item->string, "_token") && !rq_matches_any(item->string, usual_roles) &&
            !add_item(settings, item->string, item, file, error))
            return false;
    }
    for (item = cJSON_IsObject(extra) ? extra->child : NULL; item; item = item->next)
        if (!add_item(settings, item->string, item, file, error))
            return false;
    return true;
}

static bool add_lists(rq_tokenizer_settings *settings, const cJSON *json, const char *file,
                      rq_error *error) {
    static const char *const keys[] = {"extra_special_tokens", "additional_special_tokens"};
    for (size_t i = 0; i < RQ_COUNT(keys); i++) {
        const cJSON *list = rq_json_get(json, keys[i]);
        for (const cJSON *item = cJSON_IsArray(list) ? list->child : NULL; item; item = item->next)
            if (!add_item(settings, NULL, item, file, error))
                return false;
    }
    return true;
}

static bool list_specials(rq_tokenizer_settings *settings, rq_error *error) {
    for (size_t i = 0; usual_roles[i]; i++)
        if (!add_usual_role(settings, i, error))
            return false;
    return add_own_roles(settings, settings->config, CONFIG, error) &&
           add_own_roles(settings, settings->map, MAP, error) &&
           add_lists(settings, settings->config, CONFIG, error) &&
           add_lists(settings, settings->map, MAP, error);
}

bool rq_tokenizer_settings_read(rq_tokenizer_settings *settings, const rq_side_source *files,
                                rq_error *error) {
    *settings = (rq_tokenizer_settings){0};
    if (!rq_side_json(files, CONFIG, false, &settings->config, error))
        return false;
    if (!rq_json_get(settings->config, "added_tokens_decoder") &&
        !(rq_side_json(files, MAP, false, &settings->map, error) &&
          rq_side_json(files, "added_tokens.json", false, &settings->added, error)))
        return false;
    return read_class(settings, files, error) && list_specials(settings, error);
}

void rq_tokenizer_settings_free(rq_tokenizer_settings *settings) {
    cJSON_Delete(settings->config);
    cJSON_Delete(settings->map);
    cJSON_Delete(settings->added);
    rq_arena_free(&settings->arena);
    *settings = (rq_tokenizer_settings){0};
}

const rq_special_token *rq_special_token_for(const rq_tokenizer_settings *settings,
                                             const char *role) {
    for (size_t i = 0; i < settings->special_count && settings->specials[i].role; i++)
        if (strcmp(settings->specials[i].role, role) == 0)
            return &settings->specials[i];
    return NULL;
}
