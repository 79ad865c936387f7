/* The keys that say how the model is used: its chat templates, its sampling and its pooling. */
#include <string.h>

#include "convert/export/gguf.h"
#include "formats/gguf/behaviour.h"

/* Gives a template's name as GGUF has it, with _ for whatever is no letter or digit. */
static const char *plain_name(const char *name, rq_arena *arena, rq_error *error) {
    char *plain = rq_arena_strdup(arena, name, error);
    for (char *at = plain; at && *(at += strspn(at, RQ_GGUF_TEMPLATE_LETTERS));)
        *at = '_';
    return plain;
}

static bool add_templates(rq_gguf_export *job, rq_error *error) {
    rq_arena *arena = job->plan->arena;
    rq_names names = {0};
    for (size_t i = 0; i < job->templates.count; i++) {
        const rq_named_template *template = &job->templates.items[i];
        const char *key = RQ_GGUF_TEMPLATE_KEY;
        if (strcmp(template->name, "default") != 0) {
            const char *name = plain_name(template->name, arena, error);
            if (!name || !rq_names_add(&names, arena, name, error) ||
                !(key = rq_arena_printf(arena, error, "%s.%s", key, name)))
                return false;
        }
        rq_gguf_add_text(&job->header, key, template->source);
    }
    const char *repeat = rq_names_sort(&names);
    if (repeat)
        return rq_fail(error, "%s: two of its chat templates would be named %s; rename one",
                       job->sides.path, repeat);
    if (names.count)
        rq_gguf_add_array(&job->header, "tokenizer.chat_templates", RQ_GGUF_STRING, names.count);
    for (size_t i = 0; i < names.count; i++)
        rq_gguf_put_text(&job->header, names.names[i], strlen(names.names[i]));
    return true;
}

/* llama.cpp has no do_sample. Where that is absent, the other settings are meant for engines like
 * it, and where it is false, a temperature of zero says the same. */
static bool add_sampling(rq_gguf_export *job, const cJSON *config, rq_error *error) {
    const cJSON *samples = rq_json_get(config, "do_sample");
    bool implies_sampling = false;
    for (const rq_gguf_sampling_key *key = rq_gguf_sampling_keys; key->gguf; key++) {
        const cJSON *item = rq_json_get(config, key->hf);
        const bool is_temperature = strcmp(key->gguf, RQ_GGUF_TEMPERATURE_KEY) == 0;
        if (is_temperature && cJSON_IsFalse(samples))
            rq_gguf_add_number(&job->header, key->gguf, key->kind, 0);
        else if (is_temperature && cJSON_IsTrue(samples) && !item)
            rq_gguf_add_number(&job->header, key->gguf, key->kind, 1);
        else if (key->kind == RQ_GGUF_STRING && cJSON_IsString(item))
            rq_gguf_add_text(&job->header, key->gguf, item->valuestring);
        else if (key->kind != RQ_GGUF_STRING && cJSON_IsNumber(item))
            rq_gguf_add_number(&job->header, key->gguf, key->kind, item->valuedouble);
        else if (item)
            return rq_fail(error, "%s must be %s", key->hf,
                           key->kind == RQ_GGUF_STRING ? "text" : "a number");
        implies_sampling |= item && key->implies_sampling;
    }
    if (implies_sampling && !samples)
        rq_gguf_add_number(&job->header, RQ_GGUF_SAMPLES_KEY, RQ_GGUF_BOOL, false);
    return true;
}

static bool add_suppressed(rq_gguf_export *job, const cJSON *ids, rq_error *error) {
    if (!cJSON_IsArray(ids) || !ids->child)
        return true;
    rq_gguf_add_array(&job->header, RQ_GGUF_SUPPRESSED_KEY, RQ_GGUF_I32,
                      (size_t)cJSON_GetArraySize(ids));
    for (const cJSON *id = ids->child; id; id = id->next) {
        if (!cJSON_IsNumber(id))
            return rq_fail(error, "suppress_tokens must be a list of numbers");
        rq_gguf_put_number(&job->header, RQ_GGUF_I32, id->valuedouble);
    }
    return true;
}

static bool add_generation(rq_gguf_export *job, rq_error *error) {
    cJSON *config;
    if (!rq_side_json(&job->sides, "generation_config.json", false, &config, error))
        return false;
    const bool ok = add_sampling(job, config, error) &&
                    add_suppressed(job, rq_json_get(config, "suppress_tokens"), error);
    cJSON_Delete(config);
    return ok || rq_fail_in_side_file(&job->sides, "generation_config.json", error);
}

/* NULL unless the config has one mode, over all of the text, and llama.cpp has that mode. */
static const rq_gguf_pooling *pooling_of(const cJSON *config) {
    const cJSON *mode = rq_json_get(config, "pooling_mode");
    if (cJSON_IsArray(mode) && cJSON_GetArraySize(mode) == 1)
        mode = mode->child;
    size_t flags = 0;
    for (const cJSON *item = config->child; item; item = item->next)
        flags += rq_starts_with(item->string, "pooling_mode_") && cJSON_IsTrue(item);
    for (const rq_gguf_pooling *pooling = rq_gguf_poolings; pooling->mode; pooling++)
        if (mode ? cJSON_IsString(mode) && strcmp(mode->valuestring, pooling->mode) == 0
                 : flags == 1 && cJSON_IsTrue(rq_json_get(config, pooling->flag)))
            return cJSON_IsFalse(rq_json_get(config, "include_prompt")) &&
                           strcmp(pooling->mode, "lasttoken") != 0
                       ? NULL
                       : pooling;
    return NULL;
}

static bool add_pooling(rq_gguf_export *job, const char *folder, rq_error *error) {
    const char *name = rq_arena_printf(job->plan->arena, error, "%s/config.json", folder);
    cJSON *config;
    if (!name || !rq_side_json(&job->sides, name, true, &config, error))
        return false;
    const rq_gguf_pooling *pooling = pooling_of(config);
    cJSON_Delete(config);
    if (!pooling)
        return rq_fail(error, "llama.cpp pools only by the first token, the last, or the mean of "
                              "all; " RQ_OTHER_TARGETS) ||
               rq_fail_in_side_file(&job->sides, name, error);
    rq_gguf_add_number(&job->header, ".pooling_type", RQ_GGUF_U32, pooling->type);
    return true;
}

/* sentence-transformers' steps, of which llama.cpp has the model, one pooling and a norm. */
static bool add_modules(rq_gguf_export *job, const cJSON *modules, rq_error *error) {
    bool pools = false, normalizes = false;
    for (const cJSON *module = modules ? modules->child : NULL; module; module = module->next) {
        const char *type = rq_json_string(module, "type"), *folder = rq_json_string(module, "path");
        if (!type || !folder)
            return rq_fail(error, "each module must have a type and a path") ||
                   rq_fail_in_side_file(&job->sides, "modules.json", error);
        if (rq_ends_with(type, ".Pooling") && !pools) {
            pools = true;
            if (!add_pooling(job, folder, error))
                return false;
        } else if (rq_ends_with(type, ".Normalize")) {
            normalizes = true;
        } else if (!rq_ends_with(type, ".Transformer")) {
            return rq_fail(error, "llama.cpp would leave out %s; " RQ_OTHER_TARGETS, type) ||
                   rq_fail_in_side_file(&job->sides, "modules.json", error);
        }
    }
    if (pools && !normalizes)
        rq_gguf_add_number(&job->header, RQ_GGUF_NORMALIZES_KEY, RQ_GGUF_BOOL, false);
    return true;
}

bool rq_gguf_add_behaviour(rq_gguf_export *job, rq_error *error) {
    rq_side_file file;
    cJSON *modules = NULL;
    const bool ok =
        add_templates(job, error) && add_generation(job, error) &&
        rq_side_read(&job->sides, "modules.json", RQ_MAX_JSON_BYTES, job->plan->arena, &file,
                     error) &&
        (!file.data || (modules = rq_json_parse_array(file.data, file.size, file.path, error))) &&
        add_modules(job, modules, error);
    cJSON_Delete(modules);
    return ok;
}
