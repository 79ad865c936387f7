#include "formats/gguf/imatrix.h"

#include <float.h>
#include <string.h>

#include "base/hash.h"
#include "formats/gguf/cursor.h"

#define SUMS_SUFFIX ".in_sum2"

enum { MAX_ENTRIES = 1 << 18 };

static bool add_entry(rq_imatrix *imatrix, rq_imatrix_entry entry, rq_arena *arena,
                      rq_error *error) {
    if (!entry.name)
        return false;
    if (!entry.values)
        return rq_fail(error, "%s: damaged: %s has no sums", imatrix->file.path, entry.name);
    imatrix->entries = rq_arena_grow(arena, imatrix->entries, imatrix->count, sizeof entry, error);
    if (imatrix->entries)
        imatrix->entries[imatrix->count++] = entry;
    return imatrix->entries;
}

static bool describe_texts(rq_imatrix *imatrix, const rq_gguf_header *header, rq_arena *arena,
                           rq_error *error) {
    imatrix->chunks = rq_gguf_size(rq_gguf_find(header, "imatrix.chunk_count"), 0);
    const rq_gguf_value *texts = rq_gguf_find(header, "imatrix.datasets");
    if (!texts || !texts->count || texts->kind != RQ_GGUF_STRING)
        return true;
    const char **paths = rq_gguf_load_strings(header, texts, arena, error);
    imatrix->dataset = paths ? paths[0] : NULL;
    return paths;
}

/* Its other tensors, such as the counts, scale a whole row or describe it. */
static bool list_gguf(rq_imatrix *imatrix, rq_arena *arena, rq_error *error) {
    const char *path = imatrix->file.path;
    const rq_gguf_header *header = rq_gguf_read_header(path, arena, error);
    if (!header)
        return false;
    const char *type = rq_gguf_text(rq_gguf_find(header, "general.type"));
    if (!type || strcmp(type, "imatrix") != 0)
        return rq_fail(error, "%s: a GGUF, but no importance matrix; llama-imatrix writes one",
                       path);
    for (const rq_tensor *sums = header->tensors; sums < header->tensors + header->tensor_count;
         sums++) {
        if (!rq_ends_with(sums->name, SUMS_SUFFIX))
            continue;
        if (!rq_encoding_equal(sums->encoding, rq_plain_encoding(RQ_F32)))
            return rq_fail(error, "%s: damaged: %s is not f32", path, sums->name);
        const int length = (int)(strlen(sums->name) - strlen(SUMS_SUFFIX));
        const rq_imatrix_entry entry = {rq_arena_printf(arena, error, "%.*s", length, sums->name),
                                        sums->parts[0].offset, rq_shape_count(&sums->shape),
                                        .cols = rq_tensor_cols(sums)};
        if (!add_entry(imatrix, entry, arena, error))
            return false;
    }
    return describe_texts(imatrix, header, arena, error);
}

static bool fail_unknown(const rq_file *file, rq_error *error) {
    return rq_fail(error, "%s: not an importance matrix, or a damaged one", file->path);
}

/* `data` may be NULL, to pass over the bytes. */
static bool take(const rq_file *file, uint64_t *at, void *data, uint64_t size, rq_error *error) {
    if (size > file->size - *at)
        return rq_fail(error, "%s: cut short, or not an importance matrix", file->path);
    *at += size;
    return !data || rq_file_read(file, *at - size, size, data, error);
}

/* The name's length, the name, a number of calls, the number of floats, and the floats. */
static bool list_legacy_entry(rq_imatrix *imatrix, uint64_t *at, rq_arena *arena, rq_error *error) {
    const rq_file *file = &imatrix->file;
    uint32_t length, numbers[2];
    char name[RQ_GGUF_MAX_TEXT_BYTES + 1] = {0};
    if (!take(file, at, &length, sizeof length, error))
        return false;
    if (!length || length >= sizeof name)
        return fail_unknown(file, error);
    if (!take(file, at, name, length, error) || !take(file, at, numbers, sizeof numbers, error))
        return false;
    if (rq_utf8_valid_prefix(name, strlen(name)) != length)
        return fail_unknown(file, error);
    const rq_imatrix_entry entry = {rq_arena_strdup(arena, name, error), *at, .values = numbers[1]};
    return take(file, at, NULL, entry.values * sizeof(float), error) &&
           add_entry(imatrix, entry, arena, error);
}

/* The entries may be followed by a number of chunks, and the name of the text. */
static bool list_legacy(rq_imatrix *imatrix, rq_arena *arena, rq_error *error) {
    const rq_file *file = &imatrix->file;
    uint64_t at = 0;
    uint32_t count, ending[2];
    if (!take(file, &at, &count, sizeof count, error))
        return false;
    if (count > MAX_ENTRIES)
        return fail_unknown(file, error);
    for (size_t i = 0; i < count; i++)
        if (!list_legacy_entry(imatrix, &at, arena, error))
            return false;
    if (at == file->size)
        return true;
    if (!take(file, &at, ending, sizeof ending, error) || !take(file, &at, NULL, ending[1], error))
        return false;
    if (at != file->size)
        return fail_unknown(file, error);
    imatrix->chunks = ending[0];
    char *dataset = rq_arena_alloc(arena, ending[1] + 1UL, 1, error);
    imatrix->dataset = dataset;
    return dataset && rq_file_read(file, at - ending[1], ending[1], dataset, error);
}

static bool check_sums(const rq_file *file, const rq_imatrix_entry *entry, rq_error *error) {
    float sums[4096];
    for (uint64_t done = 0; done < entry->values; done += RQ_COUNT(sums)) {
        const size_t count = rq_min(entry->values - done, RQ_COUNT(sums));
        if (!rq_file_read(file, entry->offset + done * sizeof *sums, count * sizeof *sums, sums,
                          error))
            return false;
        for (size_t i = 0; i < count; i++)
            if (!(sums[i] >= 0 && sums[i] <= FLT_MAX))
                return rq_fail(error, "%s: damaged: %s has a sum of squares that is %g", file->path,
                               entry->name, sums[i]);
    }
    return true;
}

bool rq_imatrix_open(rq_imatrix *imatrix, const char *path, rq_arena *arena, rq_error *error) {
    *imatrix = (rq_imatrix){0};
    if (!rq_file_stat(&imatrix->file, path, error) ||
        !(rq_gguf_has_magic(path) ? list_gguf : list_legacy)(imatrix, arena, error))
        return false;
    if (!imatrix->count)
        return rq_fail(error, "%s: the importance matrix is empty", path);
    for (size_t i = 0; i < imatrix->count; i++)
        if (!check_sums(&imatrix->file, &imatrix->entries[i], error))
            return false;
    return rq_hash_extent(&imatrix->file, 0, imatrix->file.size, &imatrix->xxh3, NULL, error);
}

const rq_imatrix_entry *rq_imatrix_find(const rq_imatrix *imatrix, const rq_tensor *tensor) {
    /* A tensor as it lies before it is transposed has the same name, and other columns. */
    if (!imatrix || rq_checkpoint_find_logical(imatrix->source, tensor->name) != tensor)
        return NULL;
    return imatrix->by_tensor[tensor - imatrix->source->tensors];
}

bool rq_imatrix_read(const rq_imatrix *imatrix, const rq_imatrix_entry *entry, size_t matrix,
                     float *sums, rq_error *error) {
    const size_t size = entry->cols * sizeof *sums;
    const uint64_t offset = entry->offset + matrix * size;
    const size_t rows = rq_max(entry->heads, 1);
    if (!entry->order && rows == 1)
        return rq_file_read(&imatrix->file, offset, size, sums, error);
    rq_scratch stored = {0};
    const bool ok = rq_scratch_reserve(&stored, rows * size, error) &&
                    rq_file_read(&imatrix->file, offset, rows * size, stored.data, error);
    for (size_t k = 0; ok && k < entry->cols; k++) {
        const float *column = (const float *)stored.data + (entry->order ? entry->order[k] : k);
        sums[k] = 0;
        for (size_t row = 0; row < rows; row++)
            sums[k] += column[row * entry->cols] / (float)rows;
    }
    rq_scratch_free(&stored);
    return ok;
}
