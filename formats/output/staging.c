#include "formats/output/staging.h"

#include <errno.h>
#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <stdio.h>
#include <string.h>
#include <sys/file.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include "base/access.h"
#include "base/arith.h"
#include "base/tree.h"
#include "formats/directory/manifest.h"
#include "formats/output/destination.h"

/* The manifest goes first, so that what is left never looks finished. */
static bool empty_folder(rq_arena *arena, const char *path, const rq_names *spared,
                         rq_error *error) {
    rq_names listing;
    bool ok = rq_remove_entry(arena, path, RQ_MANIFEST_NAME, error) &&
              rq_list_directory(&listing, arena, path, error);
    for (size_t i = 0; ok && i < listing.count; i++)
        ok = (spared && rq_names_contain(spared, listing.names[i])) ||
             rq_remove_entry(arena, path, listing.names[i], error);
    return ok;
}

static bool remove_folder(rq_arena *arena, const char *path, rq_error *error) {
    return !rq_is_folder(path) || (empty_folder(arena, path, NULL, error) &&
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

static bool check_destination(const rq_staging *staging, rq_error *error) {
    return staging->check(staging->destination, staging->force, error);
}

static bool same_file(const struct stat *a, const struct stat *b) {
    return a->st_dev == b->st_dev && a->st_ino == b->st_ino;
}

/* A mount point cannot be renamed, nor can a directory in a read-only one. The working directory
 * could be, but that would strand the user's shell, and one whose owner we cannot match would
 * become ours. A file system's lost+found must not move either. */
static bool must_stay(const char *path, const char *parent) {
    struct stat self, above, working;
    struct statx details;
    char recovered[PATH_MAX];
    if (stat(path, &self) != 0 || !S_ISDIR(self.st_mode) || stat(parent, &above) != 0)
        return false;
    snprintf(recovered, sizeof recovered, "%s/lost+found", path);
    return self.st_dev != above.st_dev || access(parent, W_OK) != 0 ||
           (stat(".", &working) == 0 && same_file(&self, &working)) ||
           (statx(AT_FDCWD, path, 0, 0, &details) == 0 &&
            details.stx_attributes & STATX_ATTR_MOUNT_ROOT) ||
           !rq_can_match_owner(path) || rq_exists(recovered);
}

static char *hidden_path(rq_staging *staging, const char *suffix, bool inside, rq_error *error) {
    return inside ? rq_path_join(&staging->arena, staging->destination, suffix, error)
                  : rq_arena_printf(&staging->arena, error, "%s/.%.200s%s", staging->parent,
                                    rq_path_name(staging->destination), suffix);
}

static bool choose_paths(rq_staging *staging, const char *given, rq_error *error) {
    rq_arena *arena = &staging->arena;
    char *destination = rq_exists(given) ? rq_path_resolve(arena, given, error)
                                         : rq_arena_strdup(arena, given, error);
    if (!destination || !(staging->parent = rq_path_parent(arena, destination, error)))
        return false;
    while (strlen(destination) > 1 && rq_ends_with(destination, "/"))
        destination[strlen(destination) - 1] = '\0';
    staging->destination = destination;
    staging->inside = must_stay(destination, staging->parent);

    return (staging->aside = hidden_path(staging, ".requant-old", false, error)) &&
           (staging->path = hidden_path(staging, RQ_STAGING_NAME, staging->inside, error)) &&
           (staging->journal = hidden_path(staging, RQ_JOURNAL_NAME, staging->inside, error));
}

static bool fail_taken(const rq_staging *staging, rq_error *error) {
    return rq_fail(error, "%s: another conversion is writing it", staging->destination);
}

static void release(int *lock) {
    if (*lock >= 0)
        close(*lock);
    *lock = -1;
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
    release(fd);
    return fail_taken(staging, error);
}

/* What will replace something may be as private as that is, so nobody else sees it meanwhile. */
static bool make_hidden(const rq_staging *staging, const char *path, rq_error *error) {
    return mkdir(path, rq_exists(staging->destination) ? 0700 : 0777) == 0 || errno == EEXIST ||
           rq_fail_errno(error, staging->destination, "create");
}

static bool claim_folder(rq_staging *staging, rq_error *error) {
    if (!make_hidden(staging, staging->path, error) ||
        !lock_folder(staging, staging->path, &staging->lock, error))
        return false;
    rq_make_private(staging->lock, staging->destination);
    return true;
}

/* A run that died between its two renames left the old model aside and the new one finished. */
static bool finish_earlier_move(rq_staging *staging, rq_error *error) {
    if (rq_exists(staging->aside) && !rq_exists(staging->destination)) {
        const char *manifest =
            rq_path_join(&staging->arena, staging->path, RQ_MANIFEST_NAME, error);
        if (!manifest || !move(rq_exists(manifest) ? staging->path : staging->aside,
                               staging->destination, error))
            return false;
        release(&staging->lock);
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

bool rq_staging_locate(rq_staging *staging, const char *destination, bool force, rq_error *error) {
    *staging = rq_staging_none();
    staging->check = rq_destination_check;
    staging->force = force;
    if (!choose_paths(staging, destination, error))
        return false;
    staging->interrupted = rq_exists(staging->journal);
    return true;
}

bool rq_staging_prepare(rq_staging *staging, const rq_names *finished, uint64_t bytes_needed,
                        rq_error *error) {
    return check_destination(staging, error) &&
           empty_folder(&staging->arena, staging->path, finished, error) &&
           check_space(staging, bytes_needed, error);
}

bool rq_staging_begin(rq_staging *staging, const char *destination, bool force,
                      uint64_t bytes_needed, rq_error *error) {
    *staging = rq_staging_none();
    staging->check = rq_destination_check_export;
    staging->force = force;
    return choose_paths(staging, destination, error) && check_destination(staging, error) &&
           rq_make_parents(staging->path, error) && claim_folder(staging, error) &&
           finish_earlier_move(staging, error) &&
           rq_staging_prepare(staging, NULL, bytes_needed, error);
}

/* A lock on a file, unlike one on a folder, reaches the other machines of a network. */
static bool open_journal_lock(rq_staging *staging, const char *journal, int flags,
                              rq_error *error) {
    const char *path = rq_path_join(&staging->arena, journal, "lock", error);
    if (!path)
        return false;
    staging->journal_lock = open(path, O_RDWR | O_NOFOLLOW | O_CLOEXEC | flags, 0666);
    return staging->journal_lock >= 0 || rq_fail_errno(error, path, "open");
}

/* The lock ends up shared, so that other ranks can take it too. Taking it whole first shows that
 * nobody else has it. */
static bool claim_journal(rq_staging *staging, rq_error *error) {
    if (!make_hidden(staging, staging->journal, error))
        return false;
    if (!rq_is_folder(staging->journal))
        return rq_fail(error, "%s: exists, and is not a directory", staging->journal);
    if (!open_journal_lock(staging, staging->journal, O_CREAT, error)) {
        rmdir(staging->journal);
        return false;
    }
    if ((flock(staging->journal_lock, LOCK_EX | LOCK_NB) == 0 &&
         flock(staging->journal_lock, LOCK_SH | LOCK_NB) == 0) ||
        errno != EWOULDBLOCK)
        return true;
    release(&staging->journal_lock);
    return fail_taken(staging, error);
}

bool rq_staging_join(rq_staging *staging, const char *journal, rq_error *error) {
    *staging = rq_staging_none();
    if (!open_journal_lock(staging, journal, 0, error))
        return rq_fail_in(error, "every rank must see the destination's file system");
    flock(staging->journal_lock, LOCK_SH | LOCK_NB);
    return true;
}

/* A run that died while it moved files in one by one left some of them in the destination. */
static bool take_files_back(rq_staging *staging, rq_error *error) {
    rq_arena *arena = &staging->arena;
    const char *from = staging->destination;
    rq_names moved, waiting;
    if (!staging->inside)
        return true;
    if (!rq_destination_list(from, &moved, NULL, arena, error))
        return false;
    if (!rq_names_contain(&moved, RQ_PENDING_NAME))
        return true;
    bool ok = check_destination(staging, error) &&
              rq_list_directory(&waiting, arena, staging->path, error);
    for (size_t i = 0; ok && i < moved.count; i++) {
        const char *name = moved.names[i];
        ok = strcmp(name, RQ_PENDING_NAME) == 0 || rq_names_contain(&waiting, name) ||
             move_file(arena, from, name, staging->path, name, error);
    }
    return ok;
}

bool rq_staging_claim(rq_staging *staging, rq_error *error) {
    return rq_make_parents(staging->path, error) && claim_journal(staging, error) &&
           claim_folder(staging, error) && finish_earlier_move(staging, error) &&
           take_files_back(staging, error);
}

static bool clear_destination(rq_staging *staging, const rq_names *contents,
                              const rq_observer *observer, rq_error *error) {
    rq_arena *arena = &staging->arena;
    const char *destination = staging->destination, *mark = rq_destination_mark(contents);
    bool ok = true;
    if (contents->count && strcmp(mark, RQ_PENDING_NAME) != 0) {
        rq_warn(observer, "%s cannot be replaced in one step: its files are replaced one by one",
                destination);
        ok = move_file(arena, destination, mark, destination, RQ_PENDING_NAME, error);
    }
    for (size_t i = 0; ok && i < contents->count; i++)
        if (strcmp(contents->names[i], RQ_PENDING_NAME) != 0)
            ok = rq_remove_entry(arena, destination, contents->names[i], error);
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

/* A saved recipe stays in the destination, so the folder that replaces that needs it too. */
static bool keep_recipe(rq_staging *staging, const char *name, rq_error *error) {
    rq_arena *arena = &staging->arena;
    rq_side_file recipe;
    const char *path = rq_path_join(arena, staging->path, name, error);
    if (!path ||
        !rq_side_find(&(rq_side_source){.path = staging->destination}, name, arena, &recipe, error))
        return false;
    if (rq_exists(path))
        return rq_fail(error, "%s: the model has a file of this name; move the recipe away",
                       recipe.path);
    return staging->inside || rq_side_copy(&recipe, path, NULL, &(uint64_t){0}, error);
}

static bool inherit(const char *path, const char *old, bool strict, rq_error *error) {
    const int fd = open(path, O_RDONLY | O_NOFOLLOW | O_CLOEXEC);
    if (fd < 0)
        return rq_fail_errno(error, path, "open");
    const bool ok = rq_inherit_access(fd, old, strict, error);
    close(fd);
    return ok;
}

/* An entry follows its namesake. One that has none follows the old manifest or the destination. */
static bool settle_entry(rq_staging *staging, const char *name, const rq_names *contents,
                         rq_error *error) {
    rq_arena *arena = &staging->arena;
    const bool is_folder = rq_ends_with(name, "/");
    const char *path = rq_path_join(arena, staging->path, name, error);
    const char *old = path ? rq_path_join(arena, staging->destination, name, error) : NULL;
    struct stat status;
    if (!old || (is_folder && !rq_sync(path, error)))
        return false;
    if (lstat(old, &status) == 0 && (is_folder ? S_ISDIR(status.st_mode) : S_ISREG(status.st_mode)))
        return inherit(path, old, false, error);
    if (!contents->count)
        return true;
    old = rq_path_join(arena, staging->destination, is_folder ? "" : rq_destination_mark(contents),
                       error);
    return old && inherit(path, old, false, error);
}

/* The hidden folder opens last, when all in it is as private as it will be. */
static bool settle_folder(rq_staging *staging, const rq_names *contents, const rq_names *recipes,
                          rq_error *error) {
    rq_names tree = {0};
    bool ok = true;
    for (size_t i = 0; ok && i < recipes->count; i++)
        ok = keep_recipe(staging, recipes->names[i], error);
    ok = ok && rq_list_tree(&tree, &staging->arena, staging->path, error);
    for (size_t i = tree.count; ok && i-- > 0;)
        ok = settle_entry(staging, tree.names[i], contents, error);
    return ok &&
           (staging->inside || !rq_exists(staging->destination) ||
            rq_inherit_access(staging->lock, staging->destination, true, error)) &&
           rq_sync(staging->path, error);
}

bool rq_staging_commit(rq_staging *staging, const rq_observer *observer, rq_error *error) {
    rq_names contents = {0}, recipes = {0};
    /* Checked again, since a long conversion gives the user time to put something there. */
    if (!check_destination(staging, error) ||
        (rq_exists(staging->destination) &&
         !rq_destination_list(staging->destination, &contents, &recipes, &staging->arena, error)) ||
        !settle_folder(staging, &contents, &recipes, error))
        return false;
    if (staging->inside)
        return clear_destination(staging, &contents, observer, error) &&
               move_files_in(staging, error);
    return move_folder_in(staging, observer, error) && rq_sync(staging->parent, error);
}

bool rq_staging_settle_file(const char *path, const char *replaced, rq_error *error) {
    return !replaced || inherit(path, replaced, true, error);
}

/* An empty file shows, before any work is done, whether the real one could take the old's place. */
static bool try_settling(rq_staging *staging, const char *replaced, rq_error *error) {
    const char *path = rq_path_join(&staging->arena, staging->path, "trial", error);
    return path && rq_write_new(path, "", 0, error) &&
           rq_staging_settle_file(path, replaced, error) &&
           rq_remove_entry(&staging->arena, staging->path, "trial", error);
}

bool rq_staging_begin_files(rq_staging *staging, const char *destination, rq_error *error) {
    *staging = rq_staging_none();
    return choose_paths(staging, destination, error) && rq_make_parents(staging->path, error) &&
           claim_folder(staging, error);
}

/* An unfinished file may have holes, so it is its blocks that count. */
uint64_t rq_staging_bytes_to_add(const rq_staging *staging, const rq_names *kept, uint64_t bytes) {
    for (size_t i = 0; kept && i < kept->count; i++) {
        struct stat status;
        if (fstatat(staging->lock, kept->names[i], &status, 0) == 0)
            bytes -= rq_min(bytes, (uint64_t)status.st_blocks * 512);
    }
    return bytes;
}

bool rq_staging_prepare_files(rq_staging *staging, const rq_names *kept, const char *replaced,
                              uint64_t bytes, rq_error *error) {
    if (replaced)
        rq_make_private(staging->lock, replaced);
    return empty_folder(&staging->arena, staging->path, kept, error) &&
           (!replaced || try_settling(staging, replaced, error)) &&
           check_space(staging, rq_staging_bytes_to_add(staging, kept, bytes), error);
}

/* The journal goes last: while it is there, a rerun knows that it is one. */
bool rq_staging_clear(rq_staging *staging, rq_error *error) {
    const bool claimed = rq_staging_is_claimed(staging);
    /* The earlier run may have moved the new model in, and died before it synced that. */
    if (claimed && ((staging->interrupted &&
                     !rq_sync(staging->inside ? staging->destination : staging->parent, error)) ||
                    !remove_folder(&staging->arena, staging->path, error)))
        return false;
    if (!staging->journal || staging->journal_lock < 0)
        return true;
    release(&staging->journal_lock); /* NFS cannot remove a file that is open */
    return remove_folder(&staging->arena, staging->journal, error);
}

void rq_staging_end(rq_staging *staging) {
    if (!staging->keep)
        rq_staging_clear(staging, &(rq_error){0});
    release(&staging->lock);
    release(&staging->old_lock);
    release(&staging->journal_lock);
    rq_arena_free(&staging->arena);
}
