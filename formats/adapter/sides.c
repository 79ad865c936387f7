/* The merged model's side files: the adapter's own, such as a tokenizer with more tokens, over the
 * base's, and a config that describes the result. */
#include <string.h>

#include "formats/adapter/merging.h"
#include "formats/side_files/carried.h"
#include "formats/side_files/carried_plan.h"

#define CONFIG "config.json"

/* The base's weights stay under its terms, whatever the adapter's are. */
static bool base_keeps(const char *name) {
    return strcmp(name, CONFIG) == 0 || rq_is_licence(name);
}

/* These would override an adapter's tokenizer_config.json, which transformers reads without them.
 */
static const char *const tokenizer_settings[] = {"special_tokens_map.json", "added_tokens.json",
                                                 "chat_template.*", "additional_chat_templates/*",
                                                 NULL};

struct overlay {
    rq_side_source base, adapter;
    rq_names own;       /* that come from the adapter; sorted */
    const char *config; /* NULL where it is the base's */
};

static bool generate(const void *state, const char *name, rq_arena *arena, rq_side_file *file,
                     rq_error *error) {
    const struct overlay *overlay = state;
    if (overlay->config && strcmp(name, CONFIG) == 0)
        return (file->data = overlay->config);
    const bool own = rq_names_contain(&overlay->own, name);
    return rq_side_find(own ? &overlay->adapter : &overlay->base, name, arena, file, error);
}

static const char *cleared(cJSON *object, const char *key) {
    while (cJSON_GetObjectItemCaseSensitive(object, key))
        cJSON_DeleteItemFromObjectCaseSensitive(object, key);
    return key;
}

static void edit_section(rq_json_builder *json, cJSON *section, const rq_merging *work) {
    if (work->untied)
        rq_json_add_bool(json, section, cleared(section, "tie_word_embeddings"), false);
    if (work->new_vocabulary && rq_json_get(section, "vocab_size"))
        rq_json_add_uint(json, section, cleared(section, "vocab_size"), work->new_vocabulary);
}

static bool edit_config(struct overlay *overlay, rq_merging *work, rq_error *error) {
    rq_checkpoint *base = work->base;
    rq_side_file file;
    if (!rq_side_read(&overlay->base, CONFIG, RQ_MAX_JSON_BYTES, &work->arena, &file, error))
        return false;
    if (!file.data)
        return rq_fail(error, "%s: it has gone", file.path);
    rq_json_builder json = {.root = rq_json_parse_verbatim(file.data, file.size, file.path, error)};
    if (!json.root)
        return false;
    edit_section(&json, json.root, work);
    cJSON *language = cJSON_GetObjectItemCaseSensitive(json.root, "text_config");
    if (cJSON_IsObject(language))
        edit_section(&json, language, work);
    if (!(overlay->config = rq_json_finish(&json, true, &base->arena, error)))
        return false;
    cJSON_Delete(base->config);
    return (base->config =
                rq_json_parse(overlay->config, strlen(overlay->config), file.path, error));
}

static bool list_own(struct overlay *overlay, rq_merging *work, rq_error *error) {
    rq_checkpoint *base = work->base;
    const rq_checkpoint *folder = &work->adapter.folder;
    const char *own = rq_path_resolve(&work->arena, folder->directory, error);
    const char *other = own ? rq_path_resolve(&work->arena, base->directory, error) : NULL;
    if (!other || strcmp(own, other) == 0)
        return other;
    rq_carried carried;
    if (!rq_carried_plan(&carried, folder, NULL, &work->arena, error))
        return false;
    for (size_t i = 0; i < folder->side_files.count; i++) {
        const char *name = folder->side_files.names[i];
        if (base_keeps(name) &&
            (rq_names_contain(&base->side_files, name) || strcmp(name, CONFIG) == 0))
            continue;
        if (!rq_names_contain(&carried.names, name))
            return rq_fail(
                error, "%s: %s links out of the adapter's folder; copy it there, or take it out",
                folder->directory, name);
        if (!rq_names_add(&overlay->own, &base->arena, name, error))
            return false;
    }
    return true;
}

static bool list_merged(rq_side_source *merged, const struct overlay *overlay, rq_checkpoint *base,
                        rq_error *error) {
    const bool has_tokenizer = rq_names_contain(&overlay->own, "tokenizer_config.json");
    rq_names names = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < overlay->own.count; i++)
        ok = rq_names_add(&names, &base->arena, overlay->own.names[i], error);
    for (size_t i = 0; ok && i < base->side_files.count; i++) {
        const char *name = base->side_files.names[i];
        const bool hidden = has_tokenizer && rq_matches_any(name, tokenizer_settings);
        if (!rq_names_contain(&overlay->own, name))
            ok = rq_names_add(hidden ? &merged->withheld : &names, &base->arena, name, error);
    }
    /* What an earlier adapter hid must not be found on the disk again. */
    for (size_t i = 0; ok && i < overlay->base.withheld.count; i++)
        if (!rq_names_contain(&overlay->own, overlay->base.withheld.names[i]))
            ok = rq_names_add(&merged->withheld, &base->arena, overlay->base.withheld.names[i],
                              error);
    rq_names_sort(&merged->withheld);
    rq_names_sort(&names);
    base->side_files = names;
    return ok;
}

bool rq_overlay_side_files(rq_merging *work, rq_error *error) {
    rq_checkpoint *base = work->base;
    struct overlay *overlay = rq_arena_alloc(&base->arena, 1, sizeof *overlay, error);
    if (!overlay)
        return false;
    overlay->base = rq_checkpoint_sides(base);
    overlay->adapter = rq_checkpoint_sides(&work->adapter.folder);
    if (!list_own(overlay, work, error) ||
        ((work->untied || work->new_vocabulary) && !edit_config(overlay, work, error)))
        return false;
    if (!overlay->own.count && !overlay->config)
        return true;
    base->generated =
        (rq_side_source){overlay->base.path, generate, overlay, .names = &base->side_files};
    return list_merged(&base->generated, overlay, base, error);
}
