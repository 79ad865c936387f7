#include "base/tree.h"

#include <errno.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>

#include "base/text.h"

static bool list_level(rq_names *list, rq_arena *arena, const char *root, const char *folder,
                       rq_error *error) {
    rq_arena scratch = {0};
    rq_names entries = {0};
    const char *directory = rq_path_join(&scratch, root, folder, error);
    bool ok = directory && rq_list_directory(&entries, &scratch, directory, error);
    for (size_t i = 0; ok && i < entries.count; i++) {
        const char *path = rq_path_join(&scratch, directory, entries.names[i], error);
        const char *name = path ? rq_arena_printf(&scratch, error, "%s%s%s", folder,
                                                  entries.names[i], rq_is_folder(path) ? "/" : "")
                                : NULL;
        ok = name && rq_names_add(list, arena, name, error);
    }
    rq_arena_free(&scratch);
    return ok;
}

bool rq_list_tree(rq_names *list, rq_arena *arena, const char *path, rq_error *error) {
    *list = (rq_names){0};
    bool ok = list_level(list, arena, path, "", error);
    for (size_t i = 0; ok && i < list->count; i++)
        if (rq_ends_with(list->names[i], "/"))
            ok = list_level(list, arena, path, list->names[i], error);
    rq_names_sort(list);
    return ok;
}

static bool remove_one(const char *path, rq_error *error) {
    return path && (remove(path) == 0 || errno == ENOENT || rq_fail_errno(error, path, "remove"));
}

bool rq_remove_entry(rq_arena *arena, const char *directory, const char *name, rq_error *error) {
    const char *path = rq_path_join(arena, directory, name, error);
    rq_names below = {0};
    bool ok = path && (!rq_is_folder(path) || rq_list_tree(&below, arena, path, error));
    for (size_t i = below.count; ok && i-- > 0;)
        ok = remove_one(rq_path_join(arena, path, below.names[i], error), error);
    return ok && remove_one(path, error);
}

bool rq_make_parents(const char *path, rq_error *error) {
    char prefix[PATH_MAX];
    snprintf(prefix, sizeof prefix, "%s", path);
    for (char *slash = prefix; *slash && (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        if (!rq_is_directory(prefix) && mkdir(prefix, 0777) != 0) {
            rq_fail_errno(error, prefix, "create the directory");
            if (!rq_is_directory(prefix)) /* another thread may have made it meanwhile */
                return false;
        }
        *slash = '/';
    }
    return true;
}

bool rq_is_folder(const char *path) {
    struct stat status;
    return lstat(path, &status) == 0 && S_ISDIR(status.st_mode);
}

bool rq_path_is_within(const char *path, const char *folder) {
    const size_t length = strlen(folder) - rq_ends_with(folder, "/");
    return strncmp(path, folder, length) == 0 && (!path[length] || path[length] == '/');
}

bool rq_is_inner_path(const char *path) {
    for (;; path++) {
        const size_t length = strcspn(path, "/");
        if (length <= 2 && strspn(path, ".") == length)
            return false;
        if (!*(path += length))
            return true;
    }
}
