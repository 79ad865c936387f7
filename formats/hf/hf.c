#include "formats/hf/hf.h"

#include <string.h>

#include "formats/directory/manifest.h"
#include "formats/hf/safetensors.h"
#include "formats/names.h"
#include "formats/packed/unpack.h"
#include "formats/side_files/carried.h"

static bool add_entries(rq_checkpoint *checkpoint, const rq_safetensors *header,
                        const rq_file *file, rq_error *error) {
    if (rq_json_get(header->metadata, RQ_FILE_MARK))
        return rq_fail(error, "%s: not a finished model: no manifest.json beside it lists it",
                       file->path);
    if (rq_json_string_is(header->metadata, "format", "mlx"))
        checkpoint->format = "mlx";
    for (const rq_entry *entry = header->entries; entry < header->entries + header->count;
         entry++) {
        const rq_tensor tensor = {
            .name = rq_arena_strdup(&checkpoint->arena, entry->name, error),
            .shape = entry->shape,
            .encoding = rq_plain_encoding(entry->dtype),
            .parts = {{file, entry->offset}},
        };
        if (!tensor.name || !rq_checkpoint_add(checkpoint, &tensor, error))
            return false;
    }
    return true;
}

static bool read_shard(rq_checkpoint *checkpoint, const char *name, rq_error *error) {
    const char *path = rq_path_join(&checkpoint->arena, checkpoint->directory, name, error);
    rq_file *file = rq_arena_alloc(&checkpoint->arena, 1, sizeof *file, error);
    rq_safetensors header = {0};
    const bool ok = path && file && rq_file_stat(file, path, error) &&
                    rq_safetensors_read(&header, file, error) &&
                    add_entries(checkpoint, &header, file, error);
    rq_safetensors_free(&header);
    return ok;
}

static bool check_index(rq_checkpoint *checkpoint, const rq_hf_files *files, rq_error *error) {
    const rq_checkpoint stored = {.tensors = checkpoint->stored,
                                  .tensor_count = checkpoint->stored_count};
    const cJSON *item;
    cJSON_ArrayForEach(item, rq_json_get(files->index, "weight_map")) {
        if (rq_checkpoint_find_logical(&stored, item->string))
            continue;
        const char *name = rq_logical_name(&checkpoint->arena, item->string, error);
        if (!name)
            return false;
        if (!rq_checkpoint_find_tied(checkpoint, name))
            return rq_fail(error,
                           "%s: it puts %s in %s, but no shard holds it; the index looks stale",
                           files->index_path, item->string, item->valuestring);
    }
    return true;
}

static bool read_weights(rq_checkpoint *checkpoint, const rq_names *listing, const char *chosen,
                         rq_error *error) {
    const char *named = rq_json_string(checkpoint->config, "transformers_weights");
    if (named && (!chosen || strcmp(chosen, "config.json") == 0)) {
        if (!rq_names_contain(listing, named))
            return rq_fail(error, "%s: its config's transformers_weights, %s, is missing",
                           checkpoint->directory, named);
        chosen = named;
    }
    rq_hf_files files = {0};
    bool ok =
        rq_hf_find_files(&files, &checkpoint->arena, checkpoint->directory, listing, chosen, error);
    checkpoint->warning = files.warning;
    for (size_t i = 0; ok && i < files.shards.count; i++)
        ok = read_shard(checkpoint, files.shards.names[i], error);
    ok = ok && rq_checkpoint_sort(checkpoint, error) && rq_unpack(checkpoint, error) &&
         check_index(checkpoint, &files, error);
    cJSON_Delete(files.index);
    return ok;
}

/* The directory's name or, in a cache's "models--ORG--NAME/snapshots/COMMIT", the repository's. */
static const char *directory_title(rq_checkpoint *checkpoint, rq_error *error) {
    char *path = rq_path_resolve(&checkpoint->arena, checkpoint->directory, error);
    if (!path)
        return NULL;
    char *repository = strstr(path, "/models--");
    char *snapshots = repository ? strstr(repository, "/snapshots/") : NULL;
    if (!snapshots)
        return rq_path_name(path);
    *snapshots = '\0';
    const char *name = repository + strlen("/models--"), *dashes = strstr(name, "--");
    return rq_path_name(dashes ? dashes + 2 : name);
}

bool rq_hf_adopt_directory(rq_checkpoint *checkpoint, rq_error *error) {
    checkpoint->name = directory_title(checkpoint, error);
    return checkpoint->name && rq_list_carried(&checkpoint->side_files, checkpoint->directory,
                                               &checkpoint->arena, error);
}

bool rq_hf_read(rq_checkpoint *checkpoint, rq_error *error) {
    const char *path = checkpoint->path, *chosen = NULL;
    checkpoint->format = "safetensors";
    checkpoint->directory = path;
    if (!rq_is_directory(path)) {
        chosen = rq_path_name(path);
        checkpoint->directory = rq_path_parent(&checkpoint->arena, path, error);
        if (!checkpoint->directory || !rq_file_stat(&(rq_file){0}, path, error))
            return false;
    }
    rq_names listing;
    if (!rq_list_directory(&listing, &checkpoint->arena, checkpoint->directory, error) ||
        !rq_json_load_optional(checkpoint->directory, "config.json", &checkpoint->config, error) ||
        !read_weights(checkpoint, &listing, chosen, error))
        return false;

    /* A lone file's neighbours have nothing to do with it. */
    if (chosen && !checkpoint->config) {
        checkpoint->name = chosen;
        return true;
    }
    return rq_hf_adopt_directory(checkpoint, error);
}
