#include "text/chat/templates.h"

#include <string.h>

#include "base/file.h"
#include "base/text.h"
#include "text/tokenizer/unicode.h"

#define FOLDER "additional_chat_templates"
#define EXTENSION ".jinja"

enum { MAX_TEMPLATE_BYTES = 1 << 20, MAX_TEMPLATES = 256 };

typedef struct finder {
    const rq_side_source *files;
    rq_chat_templates *found;
    rq_arena *arena;
} finder;

const rq_named_template *rq_chat_templates_find(const rq_chat_templates *templates,
                                                const char *name) {
    for (size_t i = 0; i < templates->count; i++)
        if (strcmp(templates->items[i].name, name) == 0)
            return &templates->items[i];
    return NULL;
}

static bool check_source(rq_string source, rq_error *error) {
    if (source.size > MAX_TEMPLATE_BYTES)
        return rq_fail(error, "the chat template is longer than %d bytes", MAX_TEMPLATE_BYTES);
    if (memchr(source.data, 0, source.size))
        return rq_fail(error, "it holds zero bytes, so it is damaged or not UTF-8");
    if (rq_string_starts_with(source, "version https://git-lfs"))
        return rq_fail(error, "a Git LFS pointer: the file was not downloaded (git lfs pull)");
    return rq_check_utf8(source, "the chat template", error);
}

/* It replaces an earlier one of its name. */
static bool add(finder *search, const char *name, rq_string source, const char *path,
                rq_error *error) {
    rq_chat_templates *list = search->found;
    if (!check_source(source, error))
        return rq_fail_in(error, "%s", path);
    const rq_named_template *earlier = rq_chat_templates_find(list, name);
    const size_t index = earlier ? (size_t)(earlier - list->items) : list->count;
    if (index == MAX_TEMPLATES)
        return rq_fail(error, "%s: past the limit of %d chat templates", path, MAX_TEMPLATES);

    rq_arena *arena = search->arena;
    rq_named_template copy;
    if (!(copy.name = rq_arena_strdup(arena, name, error)) ||
        !(copy.source = rq_arena_strdup(arena, source.data, error)) ||
        !(copy.path = rq_arena_strdup(arena, path, error)) ||
        !(list->items = rq_arena_grow(arena, list->items, list->count, sizeof copy, error)))
        return false;
    list->items[index] = copy;
    list->count += !earlier;
    return true;
}

static bool add_file(finder *search, const char *name, const char *file_name, rq_arena *scratch,
                     rq_error *error) {
    rq_side_file file;
    if (!rq_side_read(search->files, file_name, MAX_TEMPLATE_BYTES, scratch, &file, error))
        return false;
    if (file.why_absent)
        return rq_fail(error, "%s: %s", file.path, file.why_absent);
    return !file.data || add(search, name, (rq_string){file.data, file.size}, file.path, error);
}

static bool add_files(finder *search, rq_arena *scratch, rq_error *error) {
    rq_names entries = {0};
    if (!add_file(search, "default", "chat_template" EXTENSION, scratch, error) ||
        !rq_side_list(search->files, FOLDER, &entries, scratch, error))
        return false;
    for (size_t i = 0; i < entries.count; i++) {
        const char *entry = entries.names[i];
        if (!rq_ends_with(entry, EXTENSION))
            continue;
        const int length = (int)(strlen(entry) - strlen(EXTENSION));
        const char *name = rq_arena_printf(scratch, error, "%.*s", length, entry);
        const char *file_name = name ? rq_path_join(scratch, FOLDER, entry, error) : NULL;
        if (!file_name || !add_file(search, name, file_name, scratch, error))
            return false;
    }
    return true;
}

/* It is one template, a list of names and templates, or templates by name. */
static bool add_setting(finder *search, const cJSON *setting, const char *path, rq_error *error) {
    if (cJSON_IsString(setting))
        return add(search, "default", rq_string_of(setting->valuestring), path, error);
    const bool is_list = cJSON_IsArray(setting);
    if (setting && !is_list && !cJSON_IsObject(setting))
        return rq_fail(error, "%s: chat_template is neither text nor a list", path);
    const cJSON *entry;
    cJSON_ArrayForEach(entry, setting) {
        const char *name = is_list ? rq_json_string(entry, "name") : entry->string;
        const char *source = cJSON_GetStringValue(is_list ? rq_json_get(entry, "template") : entry);
        if (!name || !source)
            return rq_fail(error, "%s: each chat_template needs a name and a template", path);
        if (!add(search, name, rq_string_of(source), path, error))
            return false;
    }
    return true;
}

static bool add_from_json(finder *search, const char *file_name, rq_arena *scratch,
                          rq_error *error) {
    rq_side_file file;
    if (!rq_side_read(search->files, file_name, RQ_MAX_JSON_BYTES, scratch, &file, error))
        return false;
    if (!file.data)
        return true;
    cJSON *json = rq_json_parse(file.data, file.size, file.path, error);
    const bool ok =
        json && add_setting(search, rq_json_get(json, "chat_template"), file.path, error);
    cJSON_Delete(json);
    return ok;
}

bool rq_chat_templates_read(const rq_side_source *files, rq_arena *arena,
                            rq_chat_templates *templates, rq_error *error) {
    *templates = (rq_chat_templates){0};
    finder search = {files, templates, arena};
    rq_arena scratch = {0};
    bool ok = add_files(&search, &scratch, error);
    if (ok && !templates->count)
        ok = add_from_json(&search, "tokenizer_config.json", &scratch, error);
    if (ok && !templates->count)
        ok = add_from_json(&search, "chat_template.json", &scratch, error);
    rq_arena_free(&scratch);
    return ok;
}
