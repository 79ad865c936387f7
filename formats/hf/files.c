/* Which files in a directory hold the weights, or why none do. */
#include <fnmatch.h>
#include <stdio.h>
#include <string.h>

#include "formats/hf/hf.h"

#define SINGLE "model.safetensors"
#define INDEX "model.safetensors.index.json"
#define ANY_INDEX "*.safetensors.index.json"
#define ANY_SHARD "*-[0-9]*-of-[0-9]*.safetensors"

struct matches {
    size_t count;
    const char *first;
    char list[400];
};

/* Like a shell, this passes over hidden files, such as the "._" twins that macOS makes. */
static struct matches matching(const rq_names *listing, const char *pattern) {
    struct matches found = {0};
    for (size_t i = 0; i < listing->count; i++) {
        const char *name = listing->names[i];
        if (name[0] == '.' || fnmatch(pattern, name, FNM_EXTMATCH) != 0)
            continue;
        const size_t used = strlen(found.list);
        snprintf(found.list + used, sizeof found.list - used, "%s%s", used ? ", " : "", name);
        if (!found.count++)
            found.first = name;
    }
    return found;
}

static const char *find_index(const rq_names *listing) {
    if (rq_names_contain(listing, INDEX))
        return INDEX;
    const struct matches others = matching(listing, ANY_INDEX);
    return others.count == 1 && !rq_names_contain(listing, SINGLE) ? others.first : NULL;
}

static bool read_index(rq_hf_files *files, rq_arena *arena, const char *directory, const char *name,
                       rq_error *error) {
    const char *path = files->index_path = rq_path_join(arena, directory, name, error);
    if (!path || !(files->index = rq_json_load(path, error)))
        return false;
    const cJSON *map = rq_json_get(files->index, "weight_map");
    if (!cJSON_IsObject(map) || !map->child)
        return rq_fail(error, "%s: it has no weight_map", path);
    for (const cJSON *item = map->child; item; item = item->next) {
        const char *shard = cJSON_GetStringValue(item);
        if (shard && rq_starts_with(shard, "./"))
            shard += 2;
        if (!shard || !rq_is_plain_name(shard))
            return rq_fail(error, "%s: %s: its shard must be a file beside the index", path,
                           item->string);
        if (!rq_names_add(&files->shards, arena, shard, error))
            return false;
    }
    rq_names_sort(&files->shards);
    return true;
}

static bool check_shards_exist(const rq_hf_files *files, const rq_names *listing, rq_error *error) {
    const char *missing = NULL;
    size_t present = 0;
    for (size_t i = files->shards.count; i-- > 0;)
        if (rq_names_contain(listing, files->shards.names[i]))
            present++;
        else
            missing = files->shards.names[i];
    if (!missing)
        return true;
    const struct matches others = matching(listing, "model*.safetensors");
    if (!present && others.count)
        return rq_fail(error,
                       "%s: the shard %s is missing; the index looks stale, since the directory "
                       "holds %s instead",
                       files->index_path, missing, others.list);
    return rq_fail(error, "%s: the shard %s is missing (%zu of %zu are here); download it again",
                   files->index_path, missing, present, files->shards.count);
}

static bool explain_no_weights(const char *directory, const rq_names *listing, rq_error *error) {
    static const char pickle[] = "holds only pickle weights: load them in transformers and call "
                                 "save_pretrained, which writes safetensors";
    static const struct {
        const char *pattern, *verdict;
    } hints[] = {
        {"tiles.bin", "holds exported tiles, which cannot be read back"},
        {"*.bin", pickle},
        {"*.pth", pickle},
        {"*.pt", pickle},
    };
    for (size_t i = 0; i < RQ_COUNT(hints); i++) {
        const struct matches found = matching(listing, hints[i].pattern);
        if (found.count)
            return rq_fail(error, "%s (%s): %s", directory, found.list, hints[i].verdict);
    }
    return rq_fail(error, "%s: holds no safetensors weights", directory);
}

static bool choose_single(const char *directory, const rq_names *listing, const char **chosen,
                          rq_error *error) {
    const struct matches found = matching(listing, "!(adapter_model).safetensors");
    if (rq_names_contain(listing, SINGLE))
        *chosen = SINGLE;
    else if (rq_names_contain(listing, "globals.safetensors"))
        return rq_fail(error, "%s: not a finished model: it has no manifest.json", directory);
    else if (!found.count && matching(listing, "adapter_model.*").count)
        return rq_fail(error,
                       "%s: an adapter with no adapter_config.json, so its base is not known",
                       directory);
    else if (matching(listing, ANY_SHARD).count)
        *chosen = matching(listing, ANY_SHARD).first;
    else if (found.count > 1)
        return rq_fail(error, "%s: name the file that you mean: %s", directory, found.list);
    else if (!(*chosen = found.first))
        return explain_no_weights(directory, listing, error);
    return true;
}

/* transformers takes the single file first, since saving a model again leaves its old shards. An
 * index that lists the file only adds to it. */
static bool prefer_single(rq_hf_files *files, rq_arena *arena, const char *directory,
                          const rq_names *listing, rq_error *error) {
    if (!read_index(files, arena, directory, INDEX, error))
        return false;
    if (rq_names_contain(&files->shards, SINGLE))
        return check_shards_exist(files, listing, error);
    cJSON_Delete(files->index);
    *files = (rq_hf_files){
        .warning = rq_arena_printf(arena, error,
                                   "%s: reading " SINGLE ", as transformers does, and not the "
                                   "shards of " INDEX "; name that file to read them",
                                   directory)};
    return files->warning && rq_names_add(&files->shards, arena, SINGLE, error);
}

bool rq_hf_find_files(rq_hf_files *files, rq_arena *arena, const char *directory,
                      const rq_names *listing, const char *chosen, rq_error *error) {
    const char *index = find_index(listing);
    if (chosen && fnmatch(ANY_INDEX, chosen, 0) == 0) {
        index = chosen;
        chosen = NULL;
    } else if (!chosen || rq_ends_with(chosen, ".json")) {
        if (index && rq_names_contain(listing, SINGLE))
            return prefer_single(files, arena, directory, listing, error);
        chosen = NULL;
    }
    if (index) {
        if (!read_index(files, arena, directory, index, error))
            return false;
        if (!chosen || rq_names_contain(&files->shards, chosen))
            return check_shards_exist(files, listing, error);
        cJSON_Delete(files->index);
        *files = (rq_hf_files){0};
    }
    if (!chosen && !choose_single(directory, listing, &chosen, error))
        return false;
    if (fnmatch(ANY_SHARD, chosen, 0) == 0 && !rq_ends_with(chosen, "-of-00001.safetensors"))
        return rq_fail(error, "%s: %s is one shard of several, and no %s lists it", directory,
                       chosen, INDEX);
    return rq_names_add(&files->shards, arena, chosen, error);
}
