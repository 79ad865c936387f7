#include "formats/hub_cache.h"

#include <stdlib.h>
#include <string.h>

#include "base/arith.h"
#include "base/file.h"
#include "base/text.h"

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

/* A model that was downloaded by its commit has no refs/main, but often just one snapshot. */
static const char *choose_commit(const char *repository, const char *snapshots, rq_arena *arena,
                                 rq_error *error) {
    const char *main = rq_path_join(arena, repository, "refs/main", error);
    if (main && rq_exists(main)) {
        char *commit = rq_read_whole(arena, main, 256, &(size_t){0}, error);
        if (commit)
            commit[strcspn(commit, " \r\n")] = '\0';
        return !commit || rq_is_plain_name(commit) || rq_fail(error, "%s: names no commit", main)
                   ? commit
                   : NULL;
    }
    rq_names commits;
    if (!main || !rq_list_directory(&commits, arena, snapshots, error))
        return NULL;
    if (commits.count == 1)
        return commits.names[0];
    rq_fail(error, "%s: it holds %zu snapshots, and none is marked as main; name one by its path",
            snapshots, commits.count);
    return NULL;
}

const char *rq_locate_source(const char *path, rq_arena *arena, rq_error *error) {
    const size_t owner = rq_exists(path) ? 0 : owner_length(path);
    if (!owner)
        return rq_arena_strdup(arena, path, error);
    const char *root = cache_root(arena, error);
    const char *repository = root ? rq_arena_printf(arena, error, "%s/models--%.*s--%s", root,
                                                    (int)owner, path, path + owner + 1)
                                  : NULL;
    const char *snapshots = repository ? rq_path_join(arena, repository, "snapshots", error) : NULL;
    if (snapshots && !rq_is_directory(snapshots)) {
        rq_fail(error,
                "%s: no such file or directory, nor a model in the cache at %s; if it is on the "
                "Hub, run: hf download %s",
                path, root, path);
        return NULL;
    }
    const char *commit = snapshots ? choose_commit(repository, snapshots, arena, error) : NULL;
    return commit ? rq_path_join(arena, snapshots, commit, error) : NULL;
}
