#include "base/access.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/limits.h>
#include <sys/xattr.h>
#include <unistd.h>

#define OWN_LIST "system.posix_acl_access"
#define INHERITED_LIST "system.posix_acl_default"

bool rq_check_unprotected(const char *path, rq_error *error) {
    struct stat status;
    if (lstat(path, &status) != 0 || S_ISLNK(status.st_mode))
        return true;
    if (!(status.st_mode & (S_IWUSR | S_IWGRP | S_IWOTH)))
        return rq_fail(error, "%s: write-protected; choose another path, or allow writing", path);
    return faccessat(AT_FDCWD, path, W_OK, AT_EACCESS) == 0 || rq_fail_errno(error, path, "write");
}

bool rq_can_match_owner(const char *folder) {
    struct stat status;
    if (stat(folder, &status) != 0)
        return true;
    if (status.st_uid == geteuid() && (status.st_gid == getegid() || group_member(status.st_gid)))
        return true;
    /* Root may lack the right in a container or on NFS, which a change to the same values shows. */
    return geteuid() == 0 && chown(folder, status.st_uid, status.st_gid) == 0;
}

/* With an access list, the mode's group bits are only a mask: alone they would grant too much. */
static bool copy_list(int fd, const char *old, const char *name) {
    char list[XATTR_SIZE_MAX];
    const ssize_t size = getxattr(old, name, list, sizeof list);
    if (size > 0)
        return fsetxattr(fd, name, list, (size_t)size, 0) == 0;
    return fgetxattr(fd, name, NULL, 0) <= 0 || fremovexattr(fd, name) == 0;
}

bool rq_inherit_access(int fd, const char *old, bool strict, rq_error *error) {
    struct stat was, is;
    if (stat(old, &was) != 0 || fstat(fd, &is) != 0)
        return rq_fail_errno(error, old, "open");
    const bool has_group = is.st_gid == was.st_gid || fchown(fd, (uid_t)-1, was.st_gid) == 0;
    if (strict && !has_group)
        return rq_fail_errno(error, old, "replace it and keep its group");

    mode_t mode = was.st_mode & (S_ISDIR(was.st_mode) ? ALLPERMS : ACCESSPERMS);
    if (!has_group)
        mode &= (mode_t)~S_IRWXG | (mode & S_IRWXO) << 3;
    if (!copy_list(fd, old, OWN_LIST) || !copy_list(fd, old, INHERITED_LIST) ||
        fstat(fd, &is) != 0 || ((is.st_mode & ALLPERMS) != mode && fchmod(fd, mode) != 0))
        return rq_fail_errno(error, old, "replace it and keep its mode");

    const bool has_owner = is.st_uid == was.st_uid || fchown(fd, was.st_uid, (gid_t)-1) == 0;
    return has_owner || !strict || rq_fail_errno(error, old, "replace it and keep its owner");
}

void rq_make_private(int fd, const char *old) {
    struct stat was, is;
    if (stat(old, &was) != 0 || fstat(fd, &is) != 0)
        return;
    if (S_ISDIR(was.st_mode))
        copy_list(fd, old, INHERITED_LIST);
    (void)!fchown(fd, (uid_t)-1, was.st_gid);
    /* Only if need be: outside the group, even the same mode would cost the set-group-ID bit. */
    const mode_t mode = S_IRWXU | (was.st_mode & S_ISGID);
    if ((is.st_mode & ALLPERMS) != mode)
        fchmod(fd, mode);
}
