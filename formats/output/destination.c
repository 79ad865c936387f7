#include "formats/output/destination.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "base/access.h"
#include "base/tree.h"
#include "formats/directory/manifest.h"

bool rq_is_saved_recipe(const char *opening) {
    char format[sizeof RQ_RECIPE_FORMAT + 1];
    return sscanf(opening, " { \"format\" : \"%15[^\"]", format) == 1 &&
           strcmp(format, RQ_RECIPE_FORMAT) == 0;
}

bool rq_is_exported_shard(const char *path) {
    static const char mark[] = "{\"__metadata__\":{\"" RQ_SHARD_MARK "\"";
    char opening[sizeof mark - 1];
    rq_file file;
    rq_error ignored;
    return rq_file_stat(&file, path, &ignored) &&
           rq_file_read(&file, sizeof(uint64_t), sizeof opening, opening, &ignored) &&
           memcmp(opening, mark, sizeof opening) == 0;
}

/* What a file manager leaves in any folder, and a result of ours that is being written. */
static bool is_litter(const char *name) {
    static const char *const litter[] = {".DS_Store", "._*", ".*" RQ_DRAFT_SUFFIX, NULL};
    return rq_matches_any(rq_path_name(name), litter);
}

bool rq_destination_list(const char *path, rq_names *contents, rq_names *recipes, rq_arena *arena,
                         rq_error *error) {
    static const char *const folders[] = {RQ_STAGING_NAME, RQ_JOURNAL_NAME, "lost+found", NULL};
    rq_names listing;
    *contents = (rq_names){0};
    if (!rq_list_directory(&listing, arena, path, error))
        return false;
    for (size_t i = 0; i < listing.count; i++) {
        const char *name = listing.names[i], *entry = rq_path_join(arena, path, name, error);
        if (!entry)
            return false;
        if (rq_is_folder(entry) ? rq_matches_any(name, folders) : is_litter(name))
            continue;
        rq_names *list = rq_has_mark(entry, rq_is_saved_recipe) ? recipes : contents;
        if (list && !rq_names_add(list, arena, name, error))
            return false;
    }
    return true;
}

const char *rq_destination_mark(const rq_names *listing) {
    if (rq_names_contain(listing, RQ_PENDING_NAME))
        return RQ_PENDING_NAME;
    return rq_names_contain(listing, RQ_EXPORT_RECORD) ? RQ_EXPORT_RECORD : RQ_MANIFEST_NAME;
}

/* Adds the file and the folders that lead to it, as rq_list_tree names them. */
static bool add_own(rq_names *own, rq_arena *arena, const char *name, rq_error *error) {
    char folder[PATH_MAX];
    snprintf(folder, sizeof folder, "%s", name);
    for (char *slash; (slash = strrchr(folder, '/')); *slash = '\0') {
        slash[1] = '\0';
        if (!rq_names_add(own, arena, folder, error))
            return false;
    }
    return rq_names_add(own, arena, name, error);
}

static bool check_shards(const cJSON *record, const char *record_path, rq_arena *arena,
                         rq_error *error) {
    const char *directory = rq_path_parent(arena, record_path, error);
    const cJSON *shard, *shards = rq_json_get(record, RQ_SHARD_MARK);
    if (!directory)
        return false;
    cJSON_ArrayForEach(shard, shards) {
        const char *name = cJSON_IsString(shard) ? shard->valuestring : "";
        const char *path = rq_path_join(arena, directory, name, error);
        if (!path)
            return false;
        if (rq_exists(path) && !rq_is_exported_shard(path))
            return rq_fail(error, "%s: another program has saved over it", path);
    }
    return true;
}

static bool list_exported(rq_names *own, rq_arena *arena, const char *path, rq_error *error) {
    cJSON *record = rq_json_load(path, error);
    const cJSON *files = rq_json_get(record, RQ_EXPORT_KEY);
    bool ok =
        record && (cJSON_IsArray(files) || rq_fail(error, "%s: not an export's record", path));
    for (const cJSON *file = ok ? files->child : NULL; ok && file; file = file->next)
        ok = !cJSON_IsString(file) || add_own(own, arena, file->valuestring, error);
    ok = ok && check_shards(record, path, arena, error);
    cJSON_Delete(record);
    return ok;
}

static bool list_converted(rq_names *own, rq_arena *arena, const char *path, rq_error *error) {
    rq_manifest manifest;
    bool ok = rq_manifest_read(&manifest, arena, path, error);
    for (size_t i = 0; ok && i < manifest.file_count; i++)
        ok = add_own(own, arena, manifest.files[i].name, error);
    return ok;
}

/* What a job writes, and so all that it may replace. */
struct kind {
    const char *noun, *mark;
    bool (*list)(rq_names *own, rq_arena *arena, const char *mark_path, rq_error *error);
};

static bool check_entry(const char *directory, const char *name, const rq_names *own,
                        rq_arena *arena, rq_error *error) {
    if (!rq_names_contain(own, name))
        return is_litter(name) ||
               rq_fail(error, "%s: holds %s, which requant did not write; move it away first",
                       directory, name);
    const char *path = rq_path_join(arena, directory, name, error);
    return path && rq_check_unprotected(path, error);
}

static bool check_entry_and_below(const char *directory, const char *name, const rq_names *own,
                                  rq_arena *arena, rq_error *error) {
    const char *path = rq_path_join(arena, directory, name, error);
    if (!path || !rq_is_folder(path))
        return path && check_entry(directory, name, own, arena, error);
    rq_names below = {0};
    const char *folder = rq_path_join(arena, name, "", error);
    bool ok = folder && check_entry(directory, folder, own, arena, error) &&
              rq_list_tree(&below, arena, path, error);
    for (size_t i = 0; ok && i < below.count; i++) {
        const char *inner = rq_path_join(arena, folder, below.names[i], error);
        ok = inner && check_entry(directory, inner, own, arena, error);
    }
    return ok;
}

static bool check_contents(const struct kind *kind, const char *path, bool force, rq_arena *arena,
                           rq_error *error) {
    rq_names contents, own = {0};
    if (!rq_destination_list(path, &contents, NULL, arena, error))
        return false;
    if (!contents.count)
        return true;
    const bool interrupted = rq_names_contain(&contents, RQ_PENDING_NAME);
    if (!force && !interrupted)
        return rq_fail(error, "%s: not empty; choose another path, or --force to replace %s", path,
                       kind->noun);
    const char *mark = interrupted ? RQ_PENDING_NAME : kind->mark;
    const char *mark_path = rq_path_join(arena, path, mark, error);
    if (!mark_path || !kind->list(&own, arena, mark_path, error))
        return rq_fail_in(error, "%s: not empty, and --force replaces only %s", path, kind->noun);
    bool ok = rq_names_add(&own, arena, mark, error);
    rq_names_sort(&own);
    for (size_t i = 0; ok && i < contents.count; i++)
        ok = check_entry_and_below(path, contents.names[i], &own, arena, error);
    return ok;
}

static bool check(const struct kind *kind, const char *path, bool force, rq_error *error) {
    if (!rq_exists(path))
        return true;
    if (!rq_is_directory(path))
        return rq_fail(error, "%s: exists, and is not a directory", path);
    rq_arena scratch = {0};
    const char *resolved = rq_path_resolve(&scratch, path, error);
    const bool ok = resolved && check_contents(kind, path, force, &scratch, error) &&
                    rq_check_unprotected(resolved, error);
    rq_arena_free(&scratch);
    return ok;
}

bool rq_destination_check(const char *path, bool force, rq_error *error) {
    return check(&(struct kind){"a converted model", RQ_MANIFEST_NAME, list_converted}, path, force,
                 error);
}

bool rq_destination_check_export(const char *path, bool force, rq_error *error) {
    return check(&(struct kind){"an earlier export", RQ_EXPORT_RECORD, list_exported}, path, force,
                 error);
}

bool rq_destination_has(const char *path, const char *mark) {
    char mark_path[PATH_MAX];
    snprintf(mark_path, sizeof mark_path, "%s/%s", path, mark);
    return rq_exists(mark_path);
}

static bool check_outside(rq_arena *arena, const char *destination, const char *path,
                          rq_error *error) {
    const char *resolved = rq_path_resolve(arena, path, error);
    if (!resolved)
        return false;
    if (rq_path_is_within(resolved, destination))
        return rq_fail(error, "%s: is the source, or holds it; choose another destination",
                       destination);
    return true;
}

bool rq_destination_check_apart(const char *path, const rq_checkpoint *source, rq_error *error) {
    if (!rq_is_directory(path))
        return true;
    rq_arena scratch = {0};
    const char *destination = rq_path_resolve(&scratch, path, error);
    bool ok = destination && check_outside(&scratch, destination, source->directory, error);
    /* The source's files may be links into the destination. */
    for (size_t i = 0; ok && i < source->tensor_count; i++)
        if (!i || source->tensors[i].parts[0].file != source->tensors[i - 1].parts[0].file)
            ok = check_outside(&scratch, destination, rq_tensor_path(&source->tensors[i]), error);
    rq_arena_free(&scratch);
    return ok;
}
