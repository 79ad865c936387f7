#include "formats/directory/writer.h"

#include <fcntl.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/arith.h"
#include "base/hash.h"
#include "formats/directory/compress.h"
#include "formats/hf/safetensors.h"

enum { ALIGNMENT = 64, READ_BACK_BYTES = 1 << 18 };

struct part {
    rq_entry entry;
    uint64_t done; /* bytes that have been put and hashed */
};

struct rq_writer {
    rq_arena arena;
    const char *path;
    int fd;
    const char *compressed_path; /* where it is set, `path` is only a draft of that file */
    rq_listed_tensor *tensors;
    struct part (*parts)[RQ_MAX_PARTS];  /* by tensor */
    rq_hasher part_hashes[RQ_MAX_PARTS]; /* of the tensor that is under way */

    /* The file's hash covers its first `hashed` bytes, which end in in_order[frontier]. */
    rq_hasher file_hash;
    uint64_t hashed;
    struct part **in_order;
    size_t part_count, frontier;
    void *read_back;
};

/* Parts whose size divides by 64 come first, so each starts on a cache line. The rest follow,
 * widest type first, so each is still aligned for its type. */
static int by_placement(const void *left, const void *right) {
    const struct part *parts[] = {*(struct part *const *)left, *(struct part *const *)right};
    unsigned alignments[2];
    for (int i = 0; i < 2; i++)
        alignments[i] = parts[i]->entry.bytes % ALIGNMENT ? rq_dtype_bits(parts[i]->entry.dtype) / 8
                                                          : ALIGNMENT;
    if (alignments[0] != alignments[1])
        return alignments[0] > alignments[1] ? -1 : 1;
    return (parts[0] > parts[1]) - (parts[0] < parts[1]);
}

static bool list_parts(rq_writer *writer, size_t count, rq_error *error) {
    rq_arena *arena = &writer->arena;
    writer->parts = rq_arena_alloc(arena, count, sizeof *writer->parts, error);
    writer->in_order = rq_arena_alloc(arena, count, RQ_MAX_PARTS * sizeof(struct part *), error);
    if (!writer->parts || !writer->in_order)
        return false;
    rq_names names = {0};
    for (size_t i = 0; i < count; i++) {
        rq_listed_tensor *tensor = &writer->tensors[i];
        for (int part = 0; part < rq_part_count(tensor->encoding); part++) {
            const rq_part layout = rq_part_of(tensor->encoding, part, 0);
            const char *name = rq_arena_printf(arena, error, "%s%s", tensor->name, layout.suffix);
            if (!name || !rq_names_add(&names, arena, name, error))
                return false;
            if (strlen(name) > RQ_MAX_NAME_BYTES || strcmp(tensor->name, RQ_FILE_MARK) == 0)
                return rq_fail(error, "%.200s: a converted model cannot hold this name", name);
            writer->parts[i][part].entry = (rq_entry){
                name, layout.dtype, rq_part_shape(tensor->encoding, part, &tensor->shape),
                .bytes = rq_part_bytes(tensor->encoding, part, &tensor->shape)};
            writer->in_order[writer->part_count++] = &writer->parts[i][part];
            tensor->xxh3[part] = XXH3_64bits("", 0); /* an empty tensor has no bands */
        }
    }
    qsort(writer->in_order, writer->part_count, sizeof(struct part *), by_placement);
    rq_names_sort(&names);
    return names.count == writer->part_count ||
           rq_fail(error,
                   "%s: one tensor has the name of another's part; keep the other with a rule",
                   rq_path_name(writer->path));
}

static char *header_text(rq_writer *writer, size_t count, rq_error *error) {
    rq_json_builder json = rq_json_begin();
    cJSON *metadata = rq_json_add_object(&json, json.root, "__metadata__");
    rq_json_add_string(&json, metadata, RQ_FILE_MARK, "1");
    for (const rq_listed_tensor *tensor = writer->tensors; tensor < writer->tensors + count;
         tensor++)
        rq_json_add_string(&json, metadata, tensor->name,
                           rq_metadata_label(tensor->encoding, &tensor->shape).text);

    uint64_t offset = 0;
    for (size_t i = 0; i < writer->part_count; i++) {
        rq_entry *entry = &writer->in_order[i]->entry;
        entry->offset = offset;
        rq_entry_to_json(&json, entry, offset);
        offset += entry->bytes;
    }
    return rq_json_finish(&json, false, &writer->arena, error);
}

static bool write_header(rq_writer *writer, size_t count, rq_error *error) {
    const char *text = header_text(writer, count, error);
    if (!text)
        return false;
    const uint64_t size = writer->hashed = rq_header_size(text);
    const char *header = rq_header_bytes(text, size, writer->path, &writer->arena, error);
    if (!header)
        return false;
    uint64_t end = size;
    for (size_t i = 0; i < writer->part_count; i++) {
        writer->in_order[i]->entry.offset += size;
        end += writer->in_order[i]->entry.bytes;
    }
    rq_reserve_blocks(writer->fd, end);
    rq_hasher_add(&writer->file_hash, header, size);
    return rq_write_at(writer->fd, writer->path, 0, size, header, error);
}

static bool create(rq_writer *writer, const char *path, rq_error *error) {
    writer->path = path;
    writer->fd = open(path, O_RDWR | O_CREAT | O_TRUNC | O_CLOEXEC, 0666);
    return writer->fd >= 0 || rq_fail_errno(error, path, "create");
}

static bool start(rq_writer *writer, const char *path, size_t count, bool compress,
                  rq_error *error) {
    writer->read_back = rq_arena_buffer(&writer->arena, READ_BACK_BYTES, 1, error);
    if (compress && !(writer->compressed_path = rq_arena_strdup(&writer->arena, path, error)))
        return false;
    path = rq_arena_printf(&writer->arena, error, "%s%s", path, compress ? ".draft" : "");
    return writer->read_back && path && create(writer, path, error) &&
           list_parts(writer, count, error) && write_header(writer, count, error);
}

rq_writer *rq_writer_open(const char *path, rq_listed_tensor *tensors, size_t count, bool compress,
                          rq_error *error) {
    rq_arena arena = {0};
    rq_writer *writer = rq_arena_alloc(&arena, 1, sizeof *writer, error);
    if (!writer)
        return NULL;
    *writer = (rq_writer){.arena = arena, .fd = -1, .tensors = tensors};
    if (start(writer, path, count, compress, error))
        return writer;
    rq_writer_close(writer);
    return NULL;
}

bool rq_writer_put(rq_writer *writer, size_t tensor, const rq_window *window, const rq_band *band,
                   rq_error *error) {
    /* The codes go last. Two threads that each had a small write left would take turns at the
     * file's lock, finish together, and meet there again with every band. */
    for (int part = rq_part_count(band->encoding); part-- > 0;) {
        const uint64_t offset = writer->parts[tensor][part].entry.offset +
                                rq_window_offset(window, band->encoding, part);
        const size_t size = rq_band_own_bytes(band, part);
        if (!rq_write_at(writer->fd, writer->path, offset, size, band->parts[part], error))
            return false;
        if (size && !writer->compressed_path)
            rq_start_write_back(writer->fd, offset, size);
    }
    return true;
}

/* The file's hash needs its bytes in order, but a band's scales lie beyond its tensor's codes.
 * They are read back from the page cache once the hash gets there. */
static bool catch_up(rq_writer *writer, rq_error *error) {
    for (; writer->frontier < writer->part_count; writer->frontier++) {
        const struct part *part = writer->in_order[writer->frontier];
        for (const uint64_t end = part->entry.offset + part->done; writer->hashed < end;) {
            const size_t size = rq_min(end - writer->hashed, READ_BACK_BYTES);
            if (!rq_read_at(writer->fd, writer->path, writer->hashed, size, writer->read_back,
                            error))
                return false;
            rq_hasher_add(&writer->file_hash, writer->read_back, size);
            writer->hashed += size;
        }
        if (part->done < part->entry.bytes)
            break;
    }
    return true;
}

bool rq_writer_hash(rq_writer *writer, size_t tensor, const rq_band *band, rq_error *error) {
    for (int i = 0; i < rq_part_count(band->encoding); i++) {
        struct part *part = &writer->parts[tensor][i];
        const size_t size = rq_band_own_bytes(band, i);
        if (!size)
            continue;
        if (part->entry.offset + part->done == writer->hashed) {
            rq_hasher_add(&writer->file_hash, band->parts[i], size);
            writer->hashed += size;
        }
        rq_hasher_add(&writer->part_hashes[i], band->parts[i], size);
        part->done += size;
        if (part->done == part->entry.bytes) {
            writer->tensors[tensor].xxh3[i] = rq_hasher_digest(&writer->part_hashes[i]);
            writer->part_hashes[i] = (rq_hasher){0};
        }
    }
    return catch_up(writer, error);
}

/* The draft is read from the page cache, and is as a rule gone before it reaches the disk. */
static bool compress_draft(rq_writer *writer, rq_listed_file *file, rq_error *error) {
    const char *draft = writer->path;
    if (close(writer->fd) != 0) {
        writer->fd = -1;
        return rq_fail_errno(error, draft, "write");
    }
    return create(writer, writer->compressed_path, error) &&
           rq_compress_file(draft, writer->fd, writer->path, file, error) &&
           (unlink(draft) == 0 || rq_fail_errno(error, draft, "remove"));
}

bool rq_writer_finish(rq_writer *writer, rq_listed_file *file, rq_error *error) {
    if (writer->compressed_path)
        return compress_draft(writer, file, error);
    file->bytes = writer->hashed;
    file->xxh3 = rq_hasher_digest(&writer->file_hash);
    return true;
}

void rq_writer_write_back(rq_writer *writer) {
    rq_write_back_rest(writer->fd);
}

bool rq_writer_sync(rq_writer *writer, rq_error *error) {
    return fsync(writer->fd) == 0 || rq_fail_errno(error, writer->path, "sync");
}

void rq_writer_close(rq_writer *writer) {
    if (!writer)
        return;
    if (writer->fd >= 0)
        close(writer->fd);
    rq_arena_free(&writer->arena);
}
