#include "formats/directory/directory.h"

#include <fnmatch.h>
#include <string.h>

#include "base/hash.h"
#include "formats/directory/chunks.h"

#define WEIGHTS_FILES "@(globals|layer+([0-9]))?(-+([0-9])).safetensors"

static const char *const own_files[] = {
    RQ_MANIFEST_NAME, "config.json", "globals*.safetensors", "layer[0-9]*.safetensors", NULL,
};

bool rq_is_weights_name(const char *name) {
    return fnmatch(WEIGHTS_FILES, name, FNM_EXTMATCH) == 0;
}

bool rq_directory_locate(const char *path, rq_arena *arena, const char **directory,
                         rq_error *error) {
    *directory = NULL;
    const bool is_directory = rq_is_directory(path);
    if (!is_directory && !(rq_exists(path) && rq_matches_any(rq_path_name(path), own_files)))
        return true;
    const char *candidate =
        is_directory ? rq_arena_strdup(arena, path, error) : rq_path_parent(arena, path, error);
    const char *manifest =
        candidate ? rq_path_join(arena, candidate, RQ_MANIFEST_NAME, error) : NULL;
    const char *globals = manifest ? rq_path_join(arena, candidate, RQ_GLOBALS_NAME, error) : NULL;
    if (!globals)
        return false;

    /* Other programs write a manifest.json too, and either of our two signs may be damaged. */
    bool ours = rq_exists(manifest);
    if (ours && !rq_exists(globals)) {
        cJSON *json = rq_json_load(manifest, &(rq_error){0});
        ours = rq_json_string_is(json, "format", "requant");
        cJSON_Delete(json);
    }
    if (ours)
        *directory = candidate;
    return true;
}

bool rq_locate_parts(rq_tensor *tensor, const rq_safetensors *header, const rq_file *file,
                     rq_error *error) {
    for (int part = 0; part < rq_part_count(tensor->encoding); part++) {
        const rq_part layout = rq_part_of(tensor->encoding, part, 0);
        const rq_shape shape = rq_part_shape(tensor->encoding, part, &tensor->shape);
        const rq_entry *entry = rq_safetensors_find(header, tensor->name, layout.suffix);
        if (!entry || entry->dtype != layout.dtype || !rq_shape_equal(&entry->shape, &shape))
            return rq_fail(error, "the file should hold %s%s as %s %s", tensor->name, layout.suffix,
                           rq_dtype_name(layout.dtype), rq_shape_label(&shape).text);
        tensor->parts[part] = (rq_extent){file, entry->offset};
    }
    return true;
}

static int name_against_tensor(const void *name, const void *tensor) {
    return strverscmp(name, ((const rq_listed_tensor *)tensor)->name);
}

/* Parts alone cannot tell an int4 width of 7 from one of 8, so the file repeats each shape. */
static bool check_metadata(const rq_listed_tensor *tensors, size_t count,
                           const rq_safetensors *header, const rq_file *file, rq_error *error) {
    if (!rq_json_get(header->metadata, RQ_FILE_MARK))
        return rq_fail(error, "%s: not a file of a converted model", file->path);
    size_t described = 0;
    for (const cJSON *item = header->metadata->child; item; item = item->next) {
        const rq_listed_tensor *tensor =
            bsearch(item->string, tensors, count, sizeof *tensors, name_against_tensor);
        if (!tensor)
            continue;
        const rq_label expected = rq_metadata_label(tensor->encoding, &tensor->shape);
        if (!cJSON_IsString(item) || strcmp(item->valuestring, expected.text) != 0)
            return rq_fail(error, "%s: the manifest disagrees: it calls %s %s", file->path,
                           tensor->name, expected.text);
        described++;
    }
    return described == count ||
           rq_fail(error,
                   "%s: the manifest disagrees: it lists tensors that are not described here",
                   file->path);
}

/* Only a compressed file has a cache. */
static bool add_tensors(rq_checkpoint *checkpoint, const rq_listed_tensor *listed, size_t count,
                        const rq_safetensors *header, const rq_file *file, rq_chunk_cache *cache,
                        rq_error *error) {
    size_t parts = 0;
    for (size_t i = 0; i < count; i++) {
        rq_tensor tensor = {listed[i].name, listed[i].shape, listed[i].encoding,
                            .xxh3 = listed[i].xxh3, .stored = listed[i].stored};
        const bool found =
            cache ? rq_chunks_attach(&tensor, header, file, cache, &checkpoint->arena, error)
                  : rq_locate_parts(&tensor, header, file, error) ||
                        rq_fail_in(error, "%s: the manifest disagrees", file->path);
        if (!found || !rq_checkpoint_add(checkpoint, &tensor, error))
            return false;
        parts += (size_t)rq_part_count(tensor.encoding) * (cache ? 2 : 1);
    }
    if (parts != header->count)
        return rq_fail(error,
                       "%s: the manifest disagrees: it lists %zu parts, and the file holds %zu",
                       file->path, parts, header->count);
    return check_metadata(listed, count, header, file, error);
}

/* A changed config or tokenizer gives wrong answers in silence, so these are hashed at once. The
 * weights of a codec or a module are large, and only copied, which checks every hash first. */
static bool add_side_file(rq_checkpoint *checkpoint, const rq_listed_file *listed,
                          const rq_file *file, rq_error *error) {
    static const char *const weights[] = {"*.safetensors", "*.bin", "*.pt", "*.pth", NULL};
    uint64_t hash = listed->xxh3;
    if (!rq_matches_any(listed->name, weights) &&
        !rq_hash_extent(file, 0, file->size, &hash, NULL, error))
        return false;
    if (hash != listed->xxh3 || file->size != listed->bytes)
        return rq_fail(error,
                       "%s: damaged or edited: its hash is not the manifest's; convert again",
                       file->path);
    return rq_names_add(&checkpoint->side_files, &checkpoint->arena, listed->name, error);
}

static bool read_file(rq_checkpoint *checkpoint, const rq_manifest *manifest,
                      const rq_listed_file *entry, rq_chunk_cache *cache, rq_error *error) {
    const char *path = rq_path_join(&checkpoint->arena, checkpoint->directory, entry->name, error);
    rq_file *file = rq_arena_alloc(&checkpoint->arena, 1, sizeof *file, error);
    if (!path || !file || !rq_file_stat(file, path, error))
        return false;
    size_t count;
    const rq_listed_tensor *listed = rq_manifest_tensors_in(manifest, entry->name, &count);
    if (!count && !rq_is_weights_name(entry->name))
        return add_side_file(checkpoint, entry, file, error);

    rq_safetensors header = {0};
    const bool ok = rq_safetensors_read(&header, file, error) &&
                    add_tensors(checkpoint, listed, count, &header, file, cache, error);
    rq_safetensors_free(&header);
    return ok;
}

bool rq_directory_read_listed(rq_checkpoint *checkpoint, const char *directory,
                              const rq_manifest *manifest, rq_error *error) {
    rq_chunk_cache *cache = NULL;
    if (manifest->compressed && !(cache = rq_chunk_cache_make(&checkpoint->arena, error)))
        return false;
    checkpoint->format = "requant";
    checkpoint->name = manifest->source_name;
    checkpoint->directory = directory;
    for (size_t i = 0; i < manifest->file_count; i++)
        if (!read_file(checkpoint, manifest, &manifest->files[i], cache, error))
            return false;
    return rq_checkpoint_sort(checkpoint, error);
}

/* The names that change the model when it runs. */
static bool list_model_files(rq_names *names, const char *directory, rq_arena *arena,
                             rq_error *error) {
    static const char model_files[] =
        "@(@(config|generation_config|tokenizer|tokenizer_config|special_tokens_map).json|"
        "added_tokens.json|chat_template.@(json|jinja)|" WEIGHTS_FILES ")";
    static const char folder[] = "additional_chat_templates";
    rq_names listing, templates = {0};
    bool ok = rq_list_directory(&listing, arena, directory, error) &&
              rq_side_list(&(rq_side_source){.path = directory}, folder, &templates, arena, error);
    for (size_t i = 0; ok && i < listing.count; i++)
        if (fnmatch(model_files, listing.names[i], FNM_EXTMATCH) == 0)
            ok = rq_names_add(names, arena, listing.names[i], error);
    for (size_t i = 0; ok && i < templates.count; i++) {
        const char *name = rq_path_join(arena, folder, templates.names[i], error);
        ok = name && (!rq_ends_with(name, ".jinja") || rq_names_add(names, arena, name, error));
    }
    return ok;
}

bool rq_directory_check_listing(const char *directory, const rq_manifest *manifest,
                                const char **name, rq_arena *arena, rq_error *error) {
    rq_names names = {0};
    if (!list_model_files(&names, directory, arena, error))
        return false;
    for (size_t i = 0; i < names.count; i++) {
        if (!rq_manifest_find_file(manifest, names.names[i])) {
            *name = names.names[i];
            return rq_fail(error,
                           "%s: %s is not in the manifest; take it out, or add it to the source "
                           "and convert again",
                           directory, *name);
        }
    }
    return true;
}

bool rq_directory_read(rq_checkpoint *checkpoint, const char *directory, rq_error *error) {
    rq_manifest manifest;
    const char *path = rq_path_join(&checkpoint->arena, directory, RQ_MANIFEST_NAME, error);
    return path && rq_manifest_read(&manifest, &checkpoint->arena, path, error) &&
           rq_directory_read_listed(checkpoint, directory, &manifest, error) &&
           rq_directory_check_listing(directory, &manifest, &(const char *){NULL},
                                      &checkpoint->arena, error) &&
           rq_json_load_optional(directory, "config.json", &checkpoint->config, error);
}
