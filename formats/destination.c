#include "formats/destination.h"

#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "formats/manifest.h"

bool rq_destination_ignores(const char *name) {
    static const char *const ignored[] = {RQ_STAGING_NAME, RQ_JOURNAL_NAME, "lost+found",
                                          ".DS_Store",     "._*",           NULL};
    return rq_matches_any(name, ignored);
}

const char *rq_destination_mark(const rq_names *listing) {
    return rq_names_contain(listing, RQ_EXPORT_RECORD) ? RQ_EXPORT_RECORD : RQ_MANIFEST_NAME;
}

/* Leaves the list empty unless `path` is an export's record. */
static bool list_exported(rq_names *own, rq_arena *arena, const char *path, rq_error *error) {
    cJSON *record = rq_json_load(path, &(rq_error){0});
    const cJSON *files = rq_json_get(record, RQ_EXPORT_KEY);
    bool ok = true;
    for (const cJSON *file = files ? files->child : NULL; ok && file; file = file->next) {
        const char *name = cJSON_GetStringValue(file);
        ok = rq_names_add(own, arena, name ? name : "", error);
    }
    cJSON_Delete(record);
    return ok;
}

static bool list_own_files(rq_names *own, rq_arena *arena, const char *path,
                           const char *manifest_name, rq_error *error) {
    const char *manifest_path = rq_path_join(arena, path, manifest_name, error);
    rq_manifest manifest = {0};
    const bool may_be_export = strcmp(manifest_name, RQ_MANIFEST_NAME) != 0;
    if (!manifest_path || (may_be_export && !list_exported(own, arena, manifest_path, error)))
        return false;
    if (!own->count && !rq_manifest_read(&manifest, arena, manifest_path, error))
        return rq_fail_in(error, "%s: not empty, and --force replaces only a converted model",
                          path);
    bool ok = rq_names_add(own, arena, manifest_name, error);
    for (size_t i = 0; ok && i < manifest.file_count; i++)
        ok = rq_names_add(own, arena, manifest.files[i].name, error);
    rq_names_sort(own);
    return ok;
}

static bool check_contents(rq_arena *arena, const char *path, bool force, rq_error *error) {
    rq_names listing, own = {0};
    if (!rq_list_directory(&listing, arena, path, error))
        return false;
    const bool interrupted = rq_names_contain(&listing, RQ_PENDING_NAME);
    const char *mark = interrupted ? RQ_PENDING_NAME : rq_destination_mark(&listing);
    for (size_t i = 0; i < listing.count; i++) {
        const char *name = listing.names[i];
        if (rq_destination_ignores(name))
            continue;
        if (!force && !interrupted)
            return rq_fail(error,
                           "%s: not empty; choose another path, or --force to replace a "
                           "converted model",
                           path);
        if (!own.count && !list_own_files(&own, arena, path, mark, error))
            return false;
        if (!rq_names_contain(&own, name))
            return rq_fail(error, "%s: holds %s, which requant did not write; move it away first",
                           path, name);
    }
    return true;
}

bool rq_destination_check(const char *path, bool force, rq_error *error) {
    if (!rq_exists(path))
        return true;
    if (!rq_is_directory(path))
        return rq_fail(error, "%s: exists, and is not a directory", path);
    rq_arena scratch = {0};
    const bool ok = check_contents(&scratch, path, force, error);
    rq_arena_free(&scratch);
    return ok;
}

bool rq_destination_has_manifest(const char *path) {
    char manifest[PATH_MAX];
    snprintf(manifest, sizeof manifest, "%s/" RQ_MANIFEST_NAME, path);
    return rq_exists(manifest);
}

static bool check_outside(rq_arena *arena, const char *destination, const char *path,
                          rq_error *error) {
    const char *resolved = rq_path_resolve(arena, path, error);
    if (!resolved)
        return false;
    const size_t length = strlen(destination);
    if (rq_starts_with(resolved, destination) && (!resolved[length] || resolved[length] == '/'))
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
