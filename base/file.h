/* Files and directories. Every error names the path and the system's reason. */
#pragma once

#include <sys/stat.h>

#include "base/name_list.h"

/* A regular file as it was when first seen. It holds no descriptor: each read opens the file
 * again, so any number of shards fit any limit on open files, and a change is noticed. */
typedef struct rq_file {
    const char *path;
    uint64_t size;
    struct timespec modified;
} rq_file;

/* `path` must outlive the file. */
bool rq_file_stat(rq_file *file, const char *path, rq_error *error);
bool rq_file_read(const rq_file *file, uint64_t offset, size_t size, void *data, rq_error *error);
/* Reads `count` pieces of `size` bytes that start `stride` apart, and joins them. */
bool rq_file_gather(const rq_file *file, uint64_t offset, size_t size, size_t count,
                    uint64_t stride, void *data, rq_error *error);

/* For many reads. The first gives a descriptor or -1. The second returns `ok`, unless the file has
 * changed. */
int rq_file_open(const rq_file *file, rq_error *error);
bool rq_file_close(const rq_file *file, int fd, bool ok, rq_error *error);

/* The whole file and a terminating zero. A file of more than `limit` bytes is refused. */
char *rq_read_whole(rq_arena *arena, const char *path, size_t limit, size_t *size, rq_error *error);

/* pread and pwrite that finish the job. `path` is for the message. */
bool rq_read_at(int fd, const char *path, uint64_t offset, size_t size, void *data,
                rq_error *error);
bool rq_write_at(int fd, const char *path, uint64_t offset, size_t size, const void *data,
                 rq_error *error);

/* Before the writes: where the file system can, it finds all the blocks now, which is much quicker
 * than page by page. A lack of room is left for the writes to report. */
void rq_reserve_blocks(int fd, uint64_t size);

/* After a write: sets the disk to work on finished stretches at once, so that the final sync has
 * little left. It stays one stretch behind, where no thread is still writing. */
void rq_start_write_back(int fd, uint64_t offset, size_t size);
/* After the last write: the same for all that is left. */
void rq_write_back_rest(int fd);

/* Creates a file that must not exist, and syncs it. */
bool rq_write_new(const char *path, const void *data, size_t size, rq_error *error);

/* Flushes a file or a directory to the disk. */
bool rq_sync(const char *path, rq_error *error);
bool rq_sync_descriptor(int fd, const char *path, rq_error *error);

/* Opens /dev/null for each standard stream that is closed. Else the next file that we create would
 * take its number, and receive all that is printed. */
void rq_reserve_standard_streams(void);

/* True for a dangling link too, so that reading it reports the cause. */
bool rq_exists(const char *path);
bool rq_is_directory(const char *path);

char *rq_path_join(rq_arena *arena, const char *directory, const char *name, rq_error *error);
char *rq_path_parent(rq_arena *arena, const char *path, rq_error *error);
/* The absolute path with no links in it. */
char *rq_path_resolve(rq_arena *arena, const char *path, rq_error *error);
/* What follows the last slash. */
const char *rq_path_name(const char *path);

/* Whether a name that came from a file stays inside the directory that it is joined to. */
bool rq_is_plain_name(const char *name);

/* A directory's entries, sorted, without "." and "..". */
bool rq_list_directory(rq_names *list, rq_arena *arena, const char *path, rq_error *error);
