#include "formats/hf/hub_cache.h"

#include <stdlib.h>
#include <string.h>

#include "base/arith.h"
#include "base/file.h"
#include "base/text.h"
#include "base/tree.h"

#define NAME_LETTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-."

/* The length of "org" in "org/name", or 0. */
static size_t owner_length(const char *path) {
    const size_t owner = strspn(path, NAME_LETTERS);
    if (path[0] == '.' || path[owner] != '/')
        return 0;
    const char *name = path + owner + 1;
    return *name && !name[strspn(name, NAME_LETTERS)] ? owner : 0;
}

/* In huggingface_hub's order. */
static const char *cache_root(rq_arena *arena, rq_error *error) {
    static const struct {
        const char *variable, *below;
    } roots[] = {{"HF_HUB_CACHE", ""},
                 {"HUGGINGFACE_HUB_CACHE", ""},
                 {"HF_HOME", "/hub"},
                 {"XDG_CACHE_HOME", "/huggingface/hub"}};
    const char *home = getenv("HOME") ? getenv("HOME") : "";
    for (size_t i = 0; i < RQ_COUNT(roots); i++) {
        const char *value = getenv(roots[i].variable);
        const bool in_home = value && rq_starts_with(value, "~/");
        if (value && *value)
            return rq_arena_printf(arena, error, "%s%s%s", in_home ? home : "", value + in_home,
                                   roots[i].below);
    }
    return rq_arena_printf(arena, error, "%s/.cache/huggingface/hub", home);
}

static const char *read_ref(const char *ref, rq_arena *arena, rq_error *error) {
    char *commit = rq_read_whole(arena, ref, 256, &(size_t){0}, error);
    if (!commit)
        return NULL;
    commit[strcspn(commit, " \r\n")] = '\0';
    return rq_is_plain_name(commit) || rq_fail(error, "%s: names no commit", ref) ? commit : NULL;
}

/* A branch, a tag or a commit. Gives "" where the cache lacks it. */
static const char *find_commit(const char *repository, const char *revision, rq_arena *arena,
                               rq_error *error) {
    const char *ref = rq_arena_printf(arena, error, "%s/refs/%s", repository, revision);
    const char *snapshot =
        ref ? rq_arena_printf(arena, error, "%s/snapshots/%s", repository, revision) : NULL;
    if (!snapshot)
        return NULL;
    if (rq_is_inner_path(revision) && rq_exists(ref))
        return read_ref(ref, arena, error);
    return rq_is_plain_name(revision) && rq_is_directory(snapshot) ? revision : "";
}

/* A model that was downloaded by its commit has no refs/main, but often just one snapshot. */
static const char *only_commit(const char *snapshots, rq_arena *arena, rq_error *error) {
    rq_names commits;
    if (!rq_list_directory(&commits, arena, snapshots, error))
        return NULL;
    if (commits.count == 1)
        return commits.names[0];
    rq_fail(error, "%s: it holds %zu snapshots, and none is marked as main; name one by its path",
            snapshots, commits.count);
    return NULL;
}

const char *rq_locate_revision(const char *path, const char *revision, rq_arena *arena,
                               rq_error *error) {
    const size_t owner = rq_exists(path) ? 0 : owner_length(path);
    if (!owner)
        return rq_arena_strdup(arena, path, error);
    const char *root = cache_root(arena, error);
    const char *repository = root ? rq_arena_printf(arena, error, "%s/models--%.*s--%s", root,
                                                    (int)owner, path, path + owner + 1)
                                  : NULL;
    const char *snapshots = repository ? rq_path_join(arena, repository, "snapshots", error) : NULL;
    const char *commit =
        snapshots ? find_commit(repository, revision ? revision : "main", arena, error) : NULL;
    if (commit && !*commit && !revision && rq_is_directory(snapshots))
        commit = only_commit(snapshots, arena, error);
    if (commit && !*commit) {
        rq_fail(error,
                "%s: no such file or directory, nor a model in the cache at %s; if it is on the "
                "Hub, run: hf download %s%s%s",
                path, root, path, revision ? " --revision " : "", revision ? revision : "");
        return NULL;
    }
    return commit ? rq_path_join(arena, snapshots, commit, error) : NULL;
}

const char *rq_locate_source(const char *path, rq_arena *arena, rq_error *error) {
    return rq_locate_revision(path, NULL, arena, error);
}
