#include "text/tokenizer/settings.h"

#include <string.h>

#include "base/arith.h"
#include "base/text.h"
#include "model/families/others/traits.h"

#define CONFIG "tokenizer_config.json"
#define MAP "special_tokens_map.json"

static const char *const usual_roles[] = {"bos_token", "eos_token", "unk_token",  "sep_token",
                                          "pad_token", "cls_token", "mask_token", NULL};

static bool read_class(rq_tokenizer_settings *settings, const rq_side_source *files,
                       rq_error *error) {
    static const char *const generic[] = {"PreTrainedTokenizer*", "TokenizersBackend", NULL};
    const char *name = rq_json_string(settings->config, "tokenizer_class");
    if (name && rq_matches_any(name, generic))
        return true;
    cJSON *model;
    if (!rq_side_json(files, "config.json", false, &model, error))
        return false;
    const rq_traits traits = rq_traits_of(model);
    cJSON_Delete(model);
    name = name ? name : traits.tokenizer_class;
    if (name && !traits.ignores_tokenizer_class)
        settings->own_class = rq_tokenizer_class_named(name);
    return true;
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

static const char *class_default(const rq_tokenizer_class *own, size_t role) {
    if (!own)
        return NULL;
    const char *const tokens[] = {own->bos, own->eos, own->unk, NULL, own->pad, NULL, own->mask};
    return tokens[role];
}

/* A null says that there is no such token, so it hides what comes after it. */
static bool add_usual_role(rq_tokenizer_settings *settings, size_t index, rq_error *error) {
    const char *role = usual_roles[index];
    if (cJSON_GetObjectItemCaseSensitive(settings->map, role))
        return add_item(settings, role, rq_json_get(settings->map, role), MAP, error);
    if (cJSON_GetObjectItemCaseSensitive(settings->config, role))
        return add_item(settings, role, rq_json_get(settings->config, role), CONFIG, error);
    return add(settings,
               (rq_special_token){role, class_default(settings->own_class, index), NULL, NULL},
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
