#include "base/file.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/text.h"

bool rq_file_stat(rq_file *file, const char *path, rq_error *error) {
    struct stat status;
    if (stat(path, &status) != 0)
        return rq_fail_errno(error, path, "open");
    if (!S_ISREG(status.st_mode))
        return rq_fail(error, "%s: not a regular file", path);
    *file = (rq_file){path, (uint64_t)status.st_size, status.st_mtim};
    return true;
}

static bool check_unchanged(const rq_file *file, int fd, rq_error *error) {
    struct stat now;
    if (fstat(fd, &now) != 0)
        return rq_fail_errno(error, file->path, "read");
    if ((uint64_t)now.st_size != file->size || now.st_mtim.tv_sec != file->modified.tv_sec ||
        now.st_mtim.tv_nsec != file->modified.tv_nsec)
        return rq_fail(error, "%s: the file changed while it was being read", file->path);
    return true;
}

int rq_file_open(const rq_file *file, rq_error *error) {
    const int fd = open(file->path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        rq_fail_errno(error, file->path, "open");
    return fd;
}

bool rq_file_close(const rq_file *file, int fd, bool ok, rq_error *error) {
    ok = ok && check_unchanged(file, fd, error);
    close(fd);
    return ok;
}

bool rq_file_gather(const rq_file *file, uint64_t offset, size_t size, size_t count,
                    uint64_t stride, void *data, rq_error *error) {
    const int fd = rq_file_open(file, error);
    if (fd < 0)
        return false;
    bool ok = true;
    for (size_t i = 0; ok && i < count; i++)
        ok = rq_read_at(fd, file->path, offset + i * stride, size, (char *)data + i * size, error);
    return rq_file_close(file, fd, ok, error);
}

bool rq_file_read(const rq_file *file, uint64_t offset, size_t size, void *data, rq_error *error) {
    return rq_file_gather(file, offset, size, 1, 0, data, error);
}

char *rq_read_whole(rq_arena *arena, const char *path, size_t limit, size_t *size,
                    rq_error *error) {
    rq_file file;
    if (!rq_file_stat(&file, path, error))
        return NULL;
    if (file.size > limit) {
        rq_fail(error, "%s: %s is past the limit of %s for this kind of file", path,
                rq_size_label(file.size).text, rq_size_label(limit).text);
        return NULL;
    }
    char *data = rq_arena_alloc(arena, file.size + 1, 1, error);
    *size = file.size;
    return data && rq_file_read(&file, 0, file.size, data, error) ? data : NULL;
}

bool rq_read_at(int fd, const char *path, uint64_t offset, size_t size, void *data,
                rq_error *error) {
    for (size_t done = 0; done < size;) {
        const ssize_t count =
            TEMP_FAILURE_RETRY(pread(fd, (char *)data + done, size - done, (off_t)(offset + done)));
        if (count < 0)
            return rq_fail_errno(error, path, "read");
        if (count == 0)
            return rq_fail(error, "%s: the file shrank while it was being read", path);
        done += (size_t)count;
    }
    return true;
}

bool rq_write_at(int fd, const char *path, uint64_t offset, size_t size, const void *data,
                 rq_error *error) {
    for (size_t done = 0; done < size;) {
        const ssize_t count = TEMP_FAILURE_RETRY(
            pwrite(fd, (const char *)data + done, size - done, (off_t)(offset + done)));
        if (count < 0)
            return rq_fail_errno(error, path, "write");
        done += (size_t)count;
    }
    return true;
}

bool rq_sync_descriptor(int fd, const char *path, rq_error *error) {
    /* EINVAL: this file system has nothing to flush, as some say of directories. */
    return fsync(fd) == 0 || errno == EINVAL || rq_fail_errno(error, path, "sync");
}

void rq_reserve_blocks(int fd, uint64_t size) {
    fallocate(fd, FALLOC_FL_KEEP_SIZE, 0, (off_t)size);
}

void rq_start_write_back(int fd, uint64_t offset, size_t size) {
    enum { STRETCH = 4 << 20 };
    const uint64_t first = offset / STRETCH, last = (offset + size) / STRETCH;
    if (first && first < last)
        sync_file_range(fd, (off_t)((first - 1) * STRETCH), (off_t)((last - first) * STRETCH),
                        SYNC_FILE_RANGE_WRITE);
}

void rq_write_back_rest(int fd) {
    sync_file_range(fd, 0, 0, SYNC_FILE_RANGE_WRITE);
}

bool rq_write_new(const char *path, const void *data, size_t size, rq_error *error) {
    const int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (fd < 0)
        return rq_fail_errno(error, path, "create");
    const bool ok =
        rq_write_at(fd, path, 0, size, data, error) && rq_sync_descriptor(fd, path, error);
    close(fd);
    return ok;
}

bool rq_sync(const char *path, rq_error *error) {
    const int fd = open(path, O_RDONLY | O_CLOEXEC);
    if (fd < 0)
        return rq_fail_errno(error, path, "open");
    const bool ok = rq_sync_descriptor(fd, path, error);
    close(fd);
    return ok;
}

void rq_reserve_standard_streams(void) {
    int fd;
    do
        fd = open("/dev/null", O_RDWR | O_CLOEXEC);
    while (fd >= 0 && fd <= STDERR_FILENO);
    if (fd >= 0)
        close(fd);
}

bool rq_exists(const char *path) {
    struct stat status;
    return lstat(path, &status) == 0;
}

bool rq_is_directory(const char *path) {
    struct stat status;
    return stat(path, &status) == 0 && S_ISDIR(status.st_mode);
}

char *rq_path_join(rq_arena *arena, const char *directory, const char *name, rq_error *error) {
    return rq_arena_printf(arena, error, "%s%s%s", directory,
                           rq_ends_with(directory, "/") ? "" : "/", name);
}

char *rq_path_parent(rq_arena *arena, const char *path, rq_error *error) {
    char *copy = rq_arena_strdup(arena, path, error);
    return copy ? rq_arena_strdup(arena, dirname(copy), error) : NULL;
}

char *rq_path_resolve(rq_arena *arena, const char *path, rq_error *error) {
    char resolved[PATH_MAX];
    if (!realpath(path, resolved)) {
        rq_fail_errno(error, path, "open");
        return NULL;
    }
    return rq_arena_strdup(arena, resolved, error);
}

const char *rq_path_name(const char *path) {
    const char *slash = strrchr(path, '/');
    return slash ? slash + 1 : path;
}

bool rq_is_plain_name(const char *name) {
    return *name && !strchr(name, '/') && strcmp(name, ".") != 0 && strcmp(name, "..") != 0;
}

bool rq_list_directory(rq_names *list, rq_arena *arena, const char *path, rq_error *error) {
    *list = (rq_names){0};
    DIR *directory = opendir(path);
    if (!directory)
        return rq_fail_errno(error, path, "list");
    bool ok = true;
    for (const struct dirent *entry; ok && (entry = readdir(directory));)
        if (rq_is_plain_name(entry->d_name))
            ok = rq_names_add(list, arena, entry->d_name, error);
    closedir(directory);
    rq_names_sort(list);
    return ok;
}
