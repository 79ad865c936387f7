#include "convert/recipe_file.h"

#include "base/json.h"
#include "base/tree.h"
#include "formats/gguf/gguf.h"
#include "formats/gguf/shards.h"
#include "formats/output/destination.h"

static bool take_text(const char **text, const cJSON *item, rq_arena *arena, rq_error *error) {
    if (!cJSON_IsString(item))
        return rq_fail(error, "a preset, a method and each rule must be a string");
    return (*text = rq_arena_strdup(arena, item->valuestring, error));
}

static bool take_rules(rq_names *rules, const cJSON *list, rq_arena *arena, rq_error *error) {
    const char *text;
    for (const cJSON *rule = list ? list->child : NULL; rule; rule = rule->next)
        if (!take_text(&text, rule, arena, error) || !rq_names_add(rules, arena, text, error))
            return false;
    return true;
}

static bool read_recipe(rq_recipe *saved, const cJSON *json, rq_arena *arena, rq_error *error) {
    const cJSON *preset = rq_json_get(json, "preset"), *method = rq_json_get(json, "method");
    const cJSON *rules = rq_json_get(json, "rules");
    if (!cJSON_IsArray(rules))
        return rq_fail(error, "not a recipe: it has no list of rules");
    if ((preset && !take_text(&saved->preset, preset, arena, error)) ||
        (method && !take_text(&saved->method_name, method, arena, error)))
        return false;
    saved->is_fitted = cJSON_IsTrue(rq_json_get(json, "fitted"));
    return take_rules(&saved->rule_texts, rules, arena, error) &&
           take_rules(&saved->chosen, rq_json_get(json, "chosen"), arena, error) &&
           rq_recipe_parse(saved, arena, error);
}

static bool load_json(rq_recipe *saved, const char *path, rq_arena *arena, rq_error *error) {
    cJSON *json = rq_json_load(path, error);
    if (!json)
        return false;
    const bool ok = read_recipe(saved, json, arena, error);
    cJSON_Delete(json);
    if (!ok)
        error->status = RQ_BAD_INPUT;
    return ok || rq_fail_in(error, "%s", path);
}

static bool pin_type(rq_recipe *saved, const rq_tensor *tensor, rq_arena *arena, rq_error *error) {
    rq_encoding type = tensor->encoding;
    if (tensor->shape.rank < 2 || !rq_encoding_is_real(type))
        return true;
    if (!rq_encoding_is_writable(type))
        type = rq_substitute(type, RQ_GGUF_FORMAT, rq_tensor_cols(tensor));
    return rq_recipe_pin(&saved->rule_texts, tensor->name, rq_encoding_label(type).text, arena,
                         error);
}

static bool load_gguf(rq_recipe *saved, const char *path, rq_arena *arena, rq_error *error) {
    if (saved->target.format != RQ_GGUF_FORMAT)
        return rq_fail_usage(error, "--recipe %s: a GGUF is a recipe only for another GGUF", path);
    rq_arena headers = {0};
    rq_gguf_shards shards;
    bool ok = rq_gguf_open_shards(&shards, path, &headers, error);
    for (size_t i = 0; ok && i < shards.count; i++)
        for (size_t j = 0; ok && j < shards.headers[i]->tensor_count; j++)
            ok = pin_type(saved, &shards.headers[i]->tensors[j], arena, error);
    rq_arena_free(&headers);
    return ok;
}

/* Only llama.cpp's presets are budgets of their own, which take the place of a saved one. */
static bool keeps_choices(const rq_recipe *recipe, const rq_recipe *saved) {
    return !recipe->preset || rq_format_is_folder(recipe->target.format) ||
           (saved->mix && rq_mix_named(recipe->preset) == saved->mix);
}

bool rq_recipe_load(rq_recipe *recipe, const char *path, rq_arena *arena, rq_error *error) {
    rq_recipe saved = {.target = recipe->target};
    const bool is_gguf = rq_names_a_gguf(path) || rq_gguf_has_magic(path);
    bool ok = (is_gguf ? load_gguf : load_json)(&saved, path, arena, error);
    recipe->path = path;
    recipe->loaded_rules = saved.rule_texts.count;
    for (size_t i = 0; ok && i < recipe->rule_texts.count; i++)
        ok = rq_names_add(&saved.rule_texts, arena, recipe->rule_texts.names[i], error);
    recipe->rule_texts = saved.rule_texts;
    if (ok && keeps_choices(recipe, &saved)) {
        recipe->chosen = saved.chosen;
        recipe->is_fitted = saved.is_fitted;
    }
    recipe->preset = recipe->preset || saved.has_default_preset ? recipe->preset : saved.preset;
    recipe->method_name = recipe->method_name ? recipe->method_name : saved.method_name;
    return ok;
}

static void add_rules(rq_json_builder *json, const char *key, const rq_names *rules) {
    cJSON *list = rq_json_add_array(json, json->root, key);
    for (size_t i = 0; i < rules->count; i++)
        rq_json_add_string(json, list, NULL, rules->names[i]);
}

bool rq_recipe_save(const rq_recipe *recipe, const char *path, rq_error *error) {
    rq_json_builder json = rq_json_begin();
    rq_json_add_string(&json, json.root, "format", RQ_RECIPE_FORMAT);
    rq_json_add_string(&json, json.root, "preset", recipe->preset);
    rq_json_add_string(&json, json.root, "method", recipe->method_name);
    add_rules(&json, "rules", &recipe->rule_texts);
    if (recipe->chosen.count)
        add_rules(&json, "chosen", &recipe->chosen);
    if (recipe->is_fitted)
        rq_json_add_bool(&json, json.root, "fitted", true);
    rq_arena arena = {0};
    rq_output output = {0};
    const char *text = rq_json_finish(&json, true, &arena, error);
    /* The path may lie in the destination, which is yet to be made. */
    const bool ok = text && rq_make_parents(path, error) &&
                    rq_output_create(&output, path, rq_is_saved_recipe, error);
    if (ok)
        fprintf(output.file, "%s\n", text);
    rq_arena_free(&arena);
    return rq_output_end(&output, ok, error);
}
