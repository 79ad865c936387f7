#include "base/output.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <stdatomic.h>
#include <string.h>
#include <sys/vfs.h>
#include <unistd.h>

#include "base/access.h"

enum { MAX_LINKS = 40 };

bool rq_any_opening(const char *opening) {
    return opening;
}

bool rq_has_mark(const char *path, rq_mark_test *is_ours) {
    char opening[RQ_OPENING_BYTES + 1] = {0};
    rq_file file;
    rq_error ignored;
    return rq_file_stat(&file, path, &ignored) &&
           rq_file_read(&file, 0, file.size < RQ_OPENING_BYTES ? file.size : RQ_OPENING_BYTES,
                        opening, &ignored) &&
           is_ours(opening);
}

/* /dev/stdout and /dev/fd/N lead to such links, which stand for an open file and not for a path. */
static bool is_descriptor(const char *link) {
    struct statfs system;
    const int fd = open(link, O_PATH | O_NOFOLLOW | O_CLOEXEC);
    const bool found = fd >= 0 && fstatfs(fd, &system) == 0 && system.f_type == PROC_SUPER_MAGIC;
    if (fd >= 0)
        close(fd);
    return found;
}

/* Unlike realpath, this also follows a link to a file that is yet to be made. */
static bool find_target(rq_output *output, rq_error *error) {
    char *target = output->target;
    int length = snprintf(target, PATH_MAX, "%s", output->path);
    for (int i = 0; length < PATH_MAX && i < MAX_LINKS; i++) {
        char link[PATH_MAX] = {0};
        if (readlink(target, link, sizeof link - 1) < 0 || is_descriptor(target))
            return true;
        const int kept = *link == '/' ? 0 : (int)(rq_path_name(target) - target);
        length = kept + snprintf(target + kept, (size_t)(PATH_MAX - kept), "%s", link);
    }
    errno = length < PATH_MAX ? ELOOP : ENAMETOOLONG;
    return rq_fail_errno(error, output->path, "create");
}

static bool check_replaceable(const rq_output *output, rq_error *error) {
    struct stat status;
    if (lstat(output->target, &status) != 0)
        return true;
    if (!S_ISREG(status.st_mode) ||
        (status.st_size && !rq_has_mark(output->target, output->is_ours)))
        return rq_fail(error, "%s: exists, and is not an earlier result; choose another path",
                       output->path);
    return rq_check_unprotected(output->target, error);
}

/* A signal's handler removes the file of this name, so the name is set before the file exists, and
 * its first byte last. */
static bool name_temporary(rq_output *output, int attempt) {
    const char *name = rq_path_name(output->target);
    char path[PATH_MAX];
    if (snprintf(path, sizeof path, "%.*s.%.200s.%d-%d" RQ_DRAFT_SUFFIX,
                 (int)(name - output->target), output->target, name, getpid(),
                 attempt) >= PATH_MAX) {
        errno = ENAMETOOLONG;
        return false;
    }
    memcpy(output->temporary + 1, path + 1, strlen(path));
    atomic_signal_fence(memory_order_release);
    *output->temporary = *path;
    return true;
}

static int create_temporary(rq_output *output, mode_t mode) {
    for (int attempt = 0; name_temporary(output, attempt); attempt++) {
        const int fd = open(output->temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode);
        if (fd >= 0)
            return fd;
        *output->temporary = '\0';
        if (errno != EEXIST)
            break;
    }
    return -1;
}

static bool open_temporary(rq_output *output, rq_error *error) {
    const bool replaces = rq_exists(output->target);
    const int fd = create_temporary(output, replaces ? 0600 : 0666);
    if (fd < 0)
        return rq_fail_errno(error, output->path, "create");
    if ((!replaces || rq_inherit_access(fd, output->target, true, error)) &&
        ((output->file = fdopen(fd, "wb")) || rq_fail_memory(error)))
        return true;
    close(fd);
    remove(output->temporary);
    *output->temporary = '\0';
    return false;
}

bool rq_output_create(rq_output *output, const char *path, rq_mark_test *is_ours, rq_error *error) {
    output->path = path;
    output->is_ours = is_ours;
    struct stat status;
    if (!find_target(output, error))
        return false;
    /* A stream is added to, so that a file behind it loses nothing. */
    if (!*path || (lstat(output->target, &status) == 0 && !S_ISREG(status.st_mode)))
        return (output->file = fopen(path, "abe")) || rq_fail_errno(error, path, "create");
    return check_replaceable(output, error) && open_temporary(output, error);
}

bool rq_output_end(rq_output *output, bool ok, rq_error *error) {
    if (!output->file)
        return ok;
    const bool written = !ferror(output->file);
    if ((fclose(output->file) != 0 || !written) && ok)
        ok = rq_fail_errno(error, output->path, "write");
    output->file = NULL;
    if (!*output->temporary)
        return ok;
    /* Checked again, since a long job gives the user time to put something there. */
    ok = ok && rq_sync(output->temporary, error) && check_replaceable(output, error) &&
         (rename(output->temporary, output->target) == 0 ||
          rq_fail_errno(error, output->path, "replace"));
    if (!ok)
        remove(output->temporary);
    *output->temporary = '\0';
    return ok;
}
