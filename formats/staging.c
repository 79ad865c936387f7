#include "formats/staging.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "formats/destination.h"
#include "formats/manifest.h"

static bool remove_file(rq_arena *arena, const char *directory, const char *name, rq_error *error) {
    const char *path = rq_path_join(arena, directory, name, error);
    return path && (remove(path) == 0 || errno == ENOENT || rq_fail_errno(error, path, "remove"));
}

/* The manifest goes first, so that what is left never looks finished. */
static bool empty_folder(rq_arena *arena, const char *path, rq_error *error) {
    rq_names listing;
    bool ok = remove_file(arena, path, RQ_MANIFEST_NAME, error) &&
              rq_list_directory(&listing, arena, path, error);
    for (size_t i = 0; ok && i < listing.count; i++)
        ok = remove_file(arena, path, listing.names[i], error);
    return ok;
}

static bool remove_folder(rq_arena *arena, const char *path, rq_error *error) {
    return !rq_exists(path) || (empty_folder(arena, path, error) &&
                                (rmdir(path) == 0 || rq_fail_errno(error, path, "remove")));
}

static bool move(const char *from, const char *to, rq_error *error) {
    return rename(from, to) == 0 || rq_fail_errno(error, to, "move into place");
}

static bool move_file(rq_arena *arena, const char *from, const char *name, const char *to,
                      const char *new_name, rq_error *error) {
    const char *old_path = rq_path_join(arena, from, name, error);
    const char *new_path = rq_path_join(arena, to, new_name, error);
    return old_path && new_path && move(old_path, new_path, error);
}

static bool make_directories(rq_arena *arena, const char *path, rq_error *error) {
    char *prefix = rq_arena_printf(arena, error, "%s/", path);
    for (char *slash = prefix; slash && (slash = strchr(slash + 1, '/'));) {
        *slash = '\0';
        if (mkdir(prefix, 0777) != 0 && !rq_is_directory(prefix))
            return rq_fail_errno(error, prefix, "create the directory");
        *slash = '/';
    }
    return prefix;
}

static bool same_file(const struct stat *a, const struct stat *b) {
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

/* A mount point cannot be renamed, nor can a directory in a read-only one. The working directory
 * could be, but that would strand the user's shell. */
static bool must_stay(const char *path, const char *parent) {
    struct stat self, above, working;
    struct statx details;
    if (stat(path, &self) != 0 || stat(parent, &above) != 0)
        return false;
    return self.st_dev != above.st_dev || access(parent, W_OK) != 0 ||
           (stat(".", &working) == 0 && same_file(&self, &working)) ||
           (statx(AT_FDCWD, path, 0, 0, &details) == 0 &&
            details.stx_attributes & STATX_ATTR_MOUNT_ROOT);
}

static bool choose_paths(rq_staging *staging, const char *given, rq_error *error) {
    rq_arena *arena = &staging->arena;
    char *destination = rq_exists(given) ? rq_path_resolve(arena, given, error)
                                         : rq_arena_printf(arena, error, "%s", given);
    if (!destination || !(staging->parent = rq_path_parent(arena, destination, error)))
        return false;
    while (strlen(destination) > 1 && rq_ends_with(destination, "/"))
        destination[strlen(destination) - 1] = '\0';
    staging->destination = destination;
    staging->inside = must_stay(destination, staging->parent);

    const char *name = rq_path_name(destination);
    staging->aside = rq_arena_printf(arena, error, "%s/.%.200s.requant-old", staging->parent, name);
    staging->path = staging->inside ? rq_path_join(arena, destination, RQ_STAGING_NAME, error)
                                    : rq_arena_printf(arena, error, "%s/.%.200s" RQ_STAGING_NAME,
                                                      staging->parent, name);
    return staging->aside && staging->path;
}

/* Leaves `*fd` at -1 on failure. A file system that has no locks is trusted. */
static bool lock_folder(const rq_staging *staging, const char *path, int *fd, rq_error *error) {
    *fd = open(path, O_RDONLY | O_DIRECTORY | O_NOFOLLOW | O_CLOEXEC);
    if (*fd < 0)
        return rq_fail_errno(error, path, "open");
    struct stat locked, named;
    const bool taken = flock(*fd, LOCK_EX | LOCK_NB) != 0 && errno == EWOULDBLOCK;
    if (!taken && fstat(*fd, &locked) == 0 && stat(path, &named) == 0 && same_file(&locked, &named))
        return true;
    close(*fd);
    *fd = -1;
    return rq_fail(error, "%s: another conversion is writing it", staging->destination);
}

static bool claim_folder(rq_staging *staging, rq_error *error) {
    if (mkdir(staging->path, 0777) != 0 && errno != EEXIST)
        return rq_fail_errno(error, staging->destination, "create");
    return lock_folder(staging, staging->path, &staging->lock, error);
}

/* A run that died between its two renames left the old model aside and the new one finished. */
static bool finish_earlier_move(rq_staging *staging, rq_error *error) {
    if (rq_exists(staging->aside) && !rq_exists(staging->destination)) {
        const char *manifest =
            rq_path_join(&staging->arena, staging->path, RQ_MANIFEST_NAME, error);
        if (!manifest || !move(rq_exists(manifest) ? staging->path : staging->aside,
                               staging->destination, error))
            return false;
        close(staging->lock);
        staging->lock = -1;
        if (!claim_folder(staging, error))
            return false;
    }
    return remove_folder(&staging->arena, staging->aside, error);
}

static bool check_space(const rq_staging *staging, uint64_t needed, rq_error *error) {
    struct statvfs disk;
    /* Some network file systems report no size at all. */
    if (statvfs(staging->path, &disk) != 0 || !disk.f_blocks)
        return true;
    const uint64_t available = (uint64_t)disk.f_bavail * disk.f_frsize;
    return needed <= available ||
           rq_fail(error, "%s: too little disk space: %" PRIu64 " bytes needed, %" PRIu64 " free",
                   staging->destination, needed, available);
}

bool rq_staging_begin(rq_staging *staging, const char *destination, bool force,
                      uint64_t bytes_needed, rq_error *error) {
    *staging = (rq_staging){.force = force, .lock = -1, .old_lock = -1};
    return rq_destination_check(destination, force, error) &&
           choose_paths(staging, destination, error) &&
           make_directories(&staging->arena, staging->parent, error) &&
           claim_folder(staging, error) && finish_earlier_move(staging, error) &&
           rq_destination_check(destination, force, error) &&
           empty_folder(&staging->arena, staging->path, error) &&
           check_space(staging, bytes_needed, error);
}

static bool clear_destination(rq_staging *staging, const rq_observer *observer, rq_error *error) {
    rq_arena *arena = &staging->arena;
    const char *destination = staging->destination;
    rq_names listing;
    bool ok = rq_list_directory(&listing, arena, destination, error);
    const char *mark = ok ? rq_destination_mark(&listing) : NULL;
    if (ok && rq_names_contain(&listing, mark)) {
        rq_warn(observer, "%s cannot be replaced in one step: its files are replaced one by one",
                destination);
        ok = move_file(arena, destination, mark, destination, RQ_PENDING_NAME, error);
    }
    for (size_t i = 0; ok && i < listing.count; i++)
        if (!rq_destination_ignores(listing.names[i]) &&
            strcmp(listing.names[i], RQ_PENDING_NAME) != 0)
            ok = remove_file(arena, destination, listing.names[i], error);
    return ok;
}

/* Throughout, the pending manifest lists the files in the destination, which tells a later run
 * that they are ours to remove. */
static bool move_files_in(rq_staging *staging, rq_error *error) {
    rq_arena *arena = &staging->arena;
    const char *from = staging->path, *to = staging->destination;
    rq_names listing;
    if (!rq_list_directory(&listing, arena, from, error))
        return false;
    const char *mark = rq_destination_mark(&listing);
    bool ok = move_file(arena, from, mark, to, RQ_PENDING_NAME, error);
    for (size_t i = 0; ok && i < listing.count; i++)
        ok = strcmp(listing.names[i], mark) == 0 ||
             move_file(arena, from, listing.names[i], to, listing.names[i], error);
    return ok && rq_sync(to, error) && move_file(arena, to, RQ_PENDING_NAME, to, mark, error) &&
           rq_sync(to, error);
}

static bool move_folder_in(rq_staging *staging, const rq_observer *observer, rq_error *error) {
    const char *from = staging->path, *to = staging->destination;
    if (!rq_exists(to))
        return move(from, to, error);
    /* The old model is about to take the hidden folder's name, so it needs that lock too. */
    if (!lock_folder(staging, to, &staging->old_lock, error))
        return false;
    if (renameat2(AT_FDCWD, from, AT_FDCWD, to, RENAME_EXCHANGE) == 0)
        return true;
    if (errno != EINVAL && errno != ENOSYS && errno != EOPNOTSUPP)
        return rq_fail_errno(error, to, "replace");
    if (rename(from, to) == 0) /* it was empty */
        return true;

    rq_warn(observer, "this file system cannot exchange directories: %s is first renamed aside",
            to);
    if (!move(to, staging->aside, error))
        return false;
    if (move(from, to, error))
        return remove_folder(&staging->arena, staging->aside, error);
    rename(staging->aside, to);
    return false;
}

bool rq_staging_commit(rq_staging *staging, const rq_observer *observer, rq_error *error) {
    /* Checked again, since a long conversion gives the user time to put something there. */
    if (!rq_sync(staging->path, error) ||
        !rq_destination_check(staging->destination, staging->force, error))
        return false;
    if (staging->inside)
        return clear_destination(staging, observer, error) && move_files_in(staging, error);
    return move_folder_in(staging, observer, error) && rq_sync(staging->parent, error);
}

bool rq_staging_begin_file(rq_staging *staging, const char *destination, uint64_t bytes_needed,
                           rq_error *error) {
    *staging = (rq_staging){.lock = -1, .old_lock = -1};
    return choose_paths(staging, destination, error) &&
           make_directories(&staging->arena, staging->parent, error) &&
           claim_folder(staging, error) && empty_folder(&staging->arena, staging->path, error) &&
           check_space(staging, bytes_needed, error);
}

bool rq_staging_commit_file(rq_staging *staging, const char *name, rq_error *error) {
    const char *path = rq_path_join(&staging->arena, staging->path, name, error);
    return path && move(path, staging->destination, error) && rq_sync(staging->parent, error);
}

void rq_staging_end(rq_staging *staging) {
    if (staging->lock >= 0) {
        remove_folder(&staging->arena, staging->path, &(rq_error){0});
        close(staging->lock);
    }
    if (staging->old_lock >= 0)
        close(staging->old_lock);
    rq_arena_free(&staging->arena);
}
