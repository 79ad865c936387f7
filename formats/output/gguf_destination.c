#include "formats/output/gguf_destination.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "base/access.h"
#include "formats/gguf/record.h"

rq_label rq_gguf_staged_name(size_t shard) {
    rq_label name = {"gguf.partial"};
    if (shard)
        snprintf(name.text, sizeof name.text, "gguf-%zu.partial", shard + 1);
    return name;
}

static bool is_link(const char *path) {
    struct stat status;
    return lstat(path, &status) == 0 && S_ISLNK(status.st_mode);
}

/* A link stays, and what it leads to is replaced. */
static const char *whole_path(const rq_gguf_destination *destination, rq_arena *arena,
                              rq_error *error) {
    const char *path = destination->path;
    return is_link(path) ? rq_path_resolve(arena, path, error) : path;
}

const char *rq_gguf_destination_path(const rq_gguf_destination *destination, size_t shard,
                                     rq_arena *arena, rq_error *error) {
    const char *whole = whole_path(destination, arena, error);
    return whole ? rq_gguf_shard_path(whole, shard, destination->shards, arena, error) : NULL;
}

static bool has_mark(const rq_gguf_header *header) {
    const rq_gguf_value *mark = rq_gguf_find(header, RQ_GGUF_MARK_KEY);
    return mark && header->tensor_count &&
           mark->number == (double)(header->file.size - header->tensors[0].parts[0].offset);
}

/* What cannot be read as a GGUF is not, unless the fault is our own lack of memory. */
static bool find_if_ours(const char *path, bool *ours, rq_error *error) {
    rq_arena arena = {0};
    rq_error why = {0};
    rq_gguf_record record;
    const rq_gguf_header *header = rq_gguf_read_header(path, &arena, &why);
    *ours = header && (has_mark(header) ||
                       (rq_gguf_read_record(&record, path, &arena, &why) && record.is_current));
    rq_arena_free(&arena);
    return !strstr(why.message, "out of memory") || rq_fail_memory(error);
}

static bool same_file(const char *path, const struct stat *file) {
    struct stat status;
    return stat(path, &status) == 0 && status.st_dev == file->st_dev &&
           status.st_ino == file->st_ino;
}

static bool is_source(const rq_checkpoint *source, const char *path) {
    struct stat file;
    if (stat(path, &file) != 0)
        return false;
    for (size_t i = 0; i < source->tensor_count; i++) {
        const rq_tensor *tensor = &source->tensors[i];
        if ((!i || tensor->parts[0].file != tensor[-1].parts[0].file) &&
            same_file(rq_tensor_path(tensor), &file))
            return true;
    }
    /* A split's first shard may hold nothing but the metadata. */
    return same_file(rq_checkpoint_sides(source).path, &file);
}

/* A file in the way must be ours. Of the other form, what is not ours, or is the source, stays. */
static bool consider(const rq_gguf_destination *destination, const char *path, bool is_in_the_way,
                     rq_names *replaced, rq_arena *arena, rq_error *error) {
    bool ours;
    if (is_source(destination->source, path))
        return !is_in_the_way ||
               rq_fail(error, "%s: is the source; choose another destination", path);
    if (!find_if_ours(path, &ours, error))
        return false;
    if (!ours)
        return !is_in_the_way ||
               rq_fail(error,
                       "%s: exists, and --force replaces only a GGUF that requant wrote; "
                       "choose another path, or move it away",
                       path);
    if (!destination->force)
        return rq_fail(error, "%s: exists; choose another path, or --force to replace it", path);
    return rq_check_unprotected(path, error) && rq_names_add(replaced, arena, path, error);
}

/* All that goes by the destination's name. A folder that cannot be listed can still be written. */
static bool list_namesakes(const char *whole, rq_names *paths, rq_arena *arena, rq_error *error) {
    const char *parent = rq_path_parent(arena, whole, error), *own_name = rq_path_name(whole);
    rq_names listing;
    if (!parent || (rq_exists(whole) && !rq_names_add(paths, arena, whole, error)))
        return false;
    if (!rq_is_directory(parent) || access(parent, R_OK) != 0)
        return true;
    if (!rq_list_directory(&listing, arena, parent, error))
        return false;
    for (size_t i = 0; i < listing.count; i++) {
        if (!rq_names_a_shard_of(listing.names[i], own_name))
            continue;
        const char *path = rq_arena_printf(arena, error, "%.*s%s", (int)(own_name - whole), whole,
                                           listing.names[i]);
        if (!path || !rq_names_add(paths, arena, path, error))
            return false;
    }
    return true;
}

/* Sorted, and so with a first shard before its others. */
static bool list_replaced(const rq_gguf_destination *destination, rq_names *replaced,
                          rq_arena *arena, rq_error *error) {
    const char *given = destination->path;
    *replaced = (rq_names){0};
    if (!*given || rq_is_directory(given) || rq_ends_with(given, "/"))
        return rq_fail(error, "%s: a GGUF is one file; name it, as in model.gguf", given);
    if (rq_names_a_shard(rq_path_name(given)))
        return rq_fail_usage(
            error,
            "%s: that is a shard's name; give the model's, as in model.gguf, and --shard-size",
            given);
    const char *whole = whole_path(destination, arena, error);
    rq_names in_the_way = {0}, namesakes = {0};
    if (!whole || !list_namesakes(whole, &namesakes, arena, error))
        return false;
    for (size_t i = 0; i < destination->shards; i++) {
        const char *path = rq_gguf_shard_path(whole, i, destination->shards, arena, error);
        if (!path || (rq_exists(path) && !rq_names_add(&in_the_way, arena, path, error)))
            return false;
    }
    for (size_t i = 0; i < in_the_way.count; i++)
        if (!consider(destination, in_the_way.names[i], true, replaced, arena, error))
            return false;
    for (size_t i = 0; i < namesakes.count; i++)
        if (!rq_names_contain(&in_the_way, namesakes.names[i]) &&
            !consider(destination, namesakes.names[i], false, replaced, arena, error))
            return false;
    rq_names_sort(replaced);
    return true;
}

bool rq_gguf_destination_check(const rq_gguf_destination *destination, rq_error *error) {
    rq_arena arena = {0};
    const bool ok = list_replaced(destination, &(rq_names){0}, &arena, error);
    rq_arena_free(&arena);
    if (!ok && is_link(destination->path) && !rq_starts_with(error->message, destination->path))
        rq_error_prefix(error, "%s", destination->path);
    return ok;
}

static const char *staged_path(rq_staging *staging, size_t shard, rq_error *error) {
    return rq_path_join(&staging->arena, staging->path, rq_gguf_staged_name(shard).text, error);
}

bool rq_gguf_destination_recover(const rq_gguf_destination *destination, rq_staging *staging,
                                 rq_error *error) {
    for (size_t i = 0; i < destination->shards; i++) {
        const char *staged = staged_path(staging, i, error);
        const char *path =
            staged ? rq_gguf_destination_path(destination, i, &staging->arena, error) : NULL;
        if (!path)
            return false;
        if (!i && (!rq_exists(staged) || rq_exists(path)))
            return true;
        bool ours = false;
        if (!rq_exists(staged) && !find_if_ours(path, &ours, error))
            return false;
        if (ours && rename(path, staged) != 0)
            return rq_fail_errno(error, path, "move");
    }
    return true;
}

static const char *first_of(const rq_names *paths) {
    return paths->count ? paths->names[0] : NULL;
}

bool rq_gguf_destination_prepare(const rq_gguf_destination *destination, rq_staging *staging,
                                 const rq_names *kept, uint64_t bytes, rq_error *error) {
    rq_names replaced;
    return list_replaced(destination, &replaced, &staging->arena, error) &&
           rq_staging_prepare_files(staging, kept, first_of(&replaced), bytes, error);
}

static bool move_in(const rq_gguf_destination *destination, rq_staging *staging, size_t shard,
                    rq_error *error) {
    const char *staged = staged_path(staging, shard, error);
    const char *path =
        staged ? rq_gguf_destination_path(destination, shard, &staging->arena, error) : NULL;
    return path && (rename(staged, path) == 0 || rq_fail_errno(error, path, "move into place"));
}

bool rq_gguf_destination_commit(const rq_gguf_destination *destination, rq_staging *staging,
                                rq_error *error) {
    const size_t shards = destination->shards;
    const char *first = rq_gguf_destination_path(destination, 0, &staging->arena, error);
    rq_names replaced;
    /* Checked again, since a long job gives the user time to put something there. */
    if (!first || !list_replaced(destination, &replaced, &staging->arena, error))
        return false;
    for (size_t i = 0; i < shards; i++) {
        const char *staged = staged_path(staging, i, error);
        if (!staged || !rq_staging_settle_file(staged, first_of(&replaced), error))
            return false;
    }
    for (size_t i = 0; i < replaced.count; i++) {
        const char *path = replaced.names[i];
        if ((shards > 1 || strcmp(path, first) != 0) && unlink(path) != 0)
            return rq_fail_errno(error, path, "remove");
    }
    for (size_t i = 1; i < shards; i++)
        if (!move_in(destination, staging, i, error))
            return false;
    return (shards == 1 || rq_sync(staging->parent, error)) &&
           move_in(destination, staging, 0, error) && rq_sync(staging->parent, error);
}
