#include "formats/side_files/side_files.h"

#include <fcntl.h>
#include <string.h>
#include <unistd.h>

#include "base/hash.h"
#include "base/scratch.h"
#include "base/text.h"
#include "base/tree.h"

enum { COPY_BYTES = 1 << 20 };

static const char *separator(const rq_side_source *source) {
    return source->generate ? ", as " : rq_ends_with(source->path, "/") ? "" : "/";
}

bool rq_fail_in_side_file(const rq_side_source *source, const char *name, rq_error *error) {
    return rq_fail_in(error, "%s%s%s", source->path, separator(source), name);
}

static bool generate(const rq_side_source *source, const char *name, rq_arena *arena,
                     rq_side_file *file, rq_error *error) {
    if (!source->generate(source->state, name, arena, file, error))
        return false;
    if (file->data && !file->size)
        file->size = strlen(file->data);
    return true;
}

bool rq_side_find(const rq_side_source *source, const char *name, rq_arena *arena,
                  rq_side_file *file, rq_error *error) {
    *file = (rq_side_file){
        .path = rq_arena_printf(arena, error, "%s%s%s", source->path, separator(source), name)};
    if (!file->path || rq_names_contain(&source->withheld, name))
        return file->path;
    if (source->generate && !generate(source, name, arena, file, error))
        return false;
    if (rq_side_is_found(file) || file->why_absent)
        return true;
    const char *path = rq_path_join(arena, source->path, name, error);
    if (!path || !rq_exists(path))
        return path;
    if (!rq_file_stat(&file->stored, path, error))
        return false;
    file->path = path;
    file->size = file->stored.size;
    return true;
}

bool rq_side_read(const rq_side_source *source, const char *name, size_t limit, rq_arena *arena,
                  rq_side_file *file, rq_error *error) {
    return rq_side_find(source, name, arena, file, error) &&
           (file->data || !file->stored.path ||
            (file->data = rq_read_whole(arena, file->stored.path, limit, &file->size, error)));
}

bool rq_side_json(const rq_side_source *source, const char *name, bool required, cJSON **json,
                  rq_error *error) {
    *json = NULL;
    rq_arena scratch = {0};
    rq_side_file file;
    bool ok = rq_side_read(source, name, RQ_MAX_JSON_BYTES, &scratch, &file, error);
    if (ok && file.data)
        ok = (*json = rq_json_parse(file.data, file.size, file.path, error));
    else if (ok && required)
        ok = rq_fail(error, "%s: %s", file.path,
                     file.why_absent ? file.why_absent : "there is no such file");
    rq_arena_free(&scratch);
    return ok;
}

bool rq_side_list(const rq_side_source *source, const char *folder, rq_names *names,
                  rq_arena *arena, rq_error *error) {
    *names = (rq_names){0};
    const char *prefix = rq_path_join(arena, folder, "", error);
    const char *path = prefix ? rq_path_join(arena, source->path, folder, error) : NULL;
    rq_names stored = {0};
    bool ok = path && (!rq_is_directory(path) || rq_list_directory(&stored, arena, path, error));
    for (size_t i = 0; ok && i < stored.count; i++) {
        const char *name = rq_path_join(arena, folder, stored.names[i], error);
        ok = name && (*stored.names[i] == '.' || rq_names_contain(&source->withheld, name) ||
                      rq_names_add(names, arena, stored.names[i], error));
    }
    for (size_t i = 0; ok && source->names && i < source->names->count; i++)
        if (rq_starts_with(source->names->names[i], prefix))
            ok = rq_names_add(names, arena, source->names->names[i] + strlen(prefix), error);
    rq_names_sort(names);
    return ok;
}

static bool copy_bytes(const rq_side_file *file, int fd, const char *path,
                       const rq_observer *observer, uint64_t *xxh3, rq_error *error) {
    rq_hasher hash = {0};
    rq_scratch chunk = {0};
    bool ok = rq_scratch_reserve(&chunk, rq_min(file->size, COPY_BYTES), error);
    for (uint64_t done = 0; ok && done < file->size; done += COPY_BYTES) {
        const size_t size = rq_min(file->size - done, COPY_BYTES);
        const void *data = file->data ? file->data + done : chunk.data;
        ok = rq_proceed(observer, error) &&
             (file->data || rq_file_read(&file->stored, done, size, chunk.data, error)) &&
             (!path || rq_write_at(fd, path, done, size, data, error));
        if (ok)
            rq_hasher_add(&hash, data, size);
    }
    if (ok)
        *xxh3 = rq_hasher_digest(&hash);
    rq_scratch_free(&chunk);
    return ok;
}

bool rq_side_copy(const rq_side_file *file, const char *path, const rq_observer *observer,
                  uint64_t *xxh3, rq_error *error) {
    if (!path)
        return copy_bytes(file, -1, NULL, observer, xxh3, error);
    if (!rq_make_parents(path, error))
        return false;
    const int fd = open(path, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    if (fd < 0)
        return rq_fail_errno(error, path, "create");
    const bool ok =
        copy_bytes(file, fd, path, observer, xxh3, error) && rq_sync_descriptor(fd, path, error);
    close(fd);
    return ok;
}
