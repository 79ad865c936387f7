#include "formats/gguf/container.h"

#include <inttypes.h>
#include <string.h>

#include "formats/gguf/cursor.h"
#include "formats/mistakes.h"
#include "quant/gguf/gguf.h"

enum { MAX_VALUES = 1 << 16, MAX_TENSORS = 1 << 18, MAX_RANK = 4, Q2_0 = 42 };

bool rq_gguf_has_magic(const char *path) {
    rq_error ignored;
    rq_file file;
    char magic[4];
    return rq_file_stat(&file, path, &ignored) &&
           rq_file_read(&file, 0, sizeof magic, magic, &ignored) && memcmp(magic, "GGUF", 4) == 0;
}

static bool read_version(rq_cursor *cursor, rq_error *error) {
    char start[64] = {0};
    uint32_t magic_and_version[2];
    if (!rq_file_read(cursor->file, 0, rq_min(cursor->file->size, sizeof start - 1), start, error))
        return false;
    if (strncmp(start, "GGUF", rq_min(cursor->file->size, 4)) != 0)
        return rq_fail(error, "%s", rq_mistaken_for(start, "not a GGUF file"));
    if (!rq_cursor_take(cursor, magic_and_version, sizeof magic_and_version, error))
        return false;
    const uint32_t version = magic_and_version[1];
    if (version && !(version & 0xFFFF))
        return rq_fail(error, "a big-endian GGUF file; gguf-convert-endian, of Python's gguf "
                              "package, makes it little-endian");
    return version == 2 || version == 3 ||
           rq_fail(error, "GGUF version %" PRIu32 " is not supported, only 2 and 3", version);
}

static int by_key(const void *a, const void *b) {
    return strcmp(((const rq_gguf_value *)a)->key, ((const rq_gguf_value *)b)->key);
}

const rq_gguf_value *rq_gguf_find(const rq_gguf_header *header, const char *key) {
    return bsearch(&(rq_gguf_value){.key = key}, header->values, header->value_count,
                   sizeof(rq_gguf_value), by_key);
}

static bool read_values(rq_gguf_header *header, rq_cursor *cursor, rq_arena *arena,
                        rq_error *error) {
    rq_gguf_value *values = header->values =
        rq_arena_alloc(arena, header->value_count, sizeof *values, error);
    if (!values)
        return false;
    for (size_t i = 0; i < header->value_count; i++)
        if (!rq_cursor_value(cursor, &values[i], arena, error))
            return false;
    qsort(values, header->value_count, sizeof *values, by_key);
    for (size_t i = 1; i < header->value_count; i++)
        if (by_key(&values[i - 1], &values[i]) == 0)
            return rq_fail(error, "the key %s is listed twice", values[i].key);
    return true;
}

/* The fastest axis is stored first. */
static bool read_shape(rq_shape *shape, rq_cursor *cursor, rq_error *error) {
    uint32_t rank;
    if (!rq_cursor_take(cursor, &rank, sizeof rank, error))
        return false;
    if (rank > MAX_RANK)
        return rq_fail(error, "its rank is past the limit of %d", MAX_RANK);
    shape->rank = (int)rank;
    for (uint64_t weights = 1; rank-- > 0;) {
        uint64_t *dim = &shape->dims[rank];
        if (!rq_cursor_take(cursor, dim, sizeof *dim, error))
            return false;
        if (!rq_checked_mul(weights, rq_max(*dim, 1), &weights) || weights > RQ_MAX_VALUES)
            return rq_fail(error, "its shape is impossible");
    }
    return true;
}

static bool set_type(rq_tensor *tensor, uint32_t id, rq_error *error) {
    const rq_gguf_type *type = rq_gguf_type_of(id);
    if (!type)
        return rq_fail(error,
                       "its GGUF type %" PRIu32 " is %s; use a file with another quantization", id,
                       id < RQ_GGUF_TYPE_COUNT ? "retired" : "unknown to this version");
    const size_t cols = rq_tensor_cols(tensor);
    if (cols % type->values)
        return rq_fail(error, "its rows of %zu values are not whole %s blocks of %u", cols,
                       type->name, type->values);
    if (type->unpack && cols > RQ_MAX_COLS)
        return rq_fail(error, "its rows are past the limit of %d values", RQ_MAX_COLS);
    tensor->encoding = rq_shape_count(&tensor->shape) || !type->unpack ? rq_gguf_encoding(id)
                                                                       : rq_plain_encoding(RQ_F32);
    return true;
}

static bool read_tensor(rq_tensor *tensor, rq_cursor *cursor, rq_arena *arena, rq_error *error) {
    rq_extent *data = &tensor->parts[0];
    uint32_t type;
    data->file = cursor->file;
    if (!(tensor->name = rq_cursor_name(cursor, arena, error)))
        return false;
    return (read_shape(&tensor->shape, cursor, error) &&
            rq_cursor_take(cursor, &type, sizeof type, error) && set_type(tensor, type, error) &&
            rq_cursor_take(cursor, &data->offset, sizeof data->offset, error)) ||
           rq_fail_in(error, "%s", tensor->name);
}

/* As one row, since a vector may be quantized too. */
static uint64_t data_bytes(const rq_tensor *tensor) {
    return rq_encoded_bytes(tensor->encoding, &(rq_shape){2, {1, rq_shape_count(&tensor->shape)}});
}

static int by_offset(const void *left, const void *right) {
    const rq_tensor *a = left, *b = right;
    if (a->parts[0].offset != b->parts[0].offset)
        return a->parts[0].offset < b->parts[0].offset ? -1 : 1;
    return (data_bytes(a) > data_bytes(b)) - (data_bytes(a) < data_bytes(b));
}

/* Only the room that it takes tells the two meanings of type 42 apart. */
static bool refuse_older_q2_0(const rq_tensor *tensor, uint64_t room, size_t alignment,
                              rq_error *error) {
    const uint64_t older = rq_shape_count(&tensor->shape) / 128 * 34;
    if (!rq_encoding_equal(tensor->encoding, rq_gguf_encoding(Q2_0)) ||
        rq_tensor_cols(tensor) % 128 || room >= data_bytes(tensor) ||
        (room != older && room != rq_round_up(older, alignment)))
        return true;
    return rq_fail(error,
                   "%s: its type 42 is PrismML's older layout (128 values in 34 bytes), not Q2_0; "
                   "use a file with another quantization",
                   tensor->name);
}

/* Each tensor starts where the padding of the one before ends, so a misread type cannot hide. */
static bool place_tensors(rq_gguf_header *header, uint64_t header_end, rq_error *error) {
    const size_t alignment = rq_gguf_size(rq_gguf_find(header, "general.alignment"), 32);
    if (!alignment || (alignment % 8 && alignment & (alignment - 1)))
        return rq_fail(error, "general.alignment must be a power of two or a multiple of 8");
    const uint64_t start = rq_round_up(header_end, alignment);
    const uint64_t data_size = header->file.size - rq_min(start, header->file.size);
    rq_tensor *tensors = header->tensors, *last = tensors + header->tensor_count;
    qsort(tensors, header->tensor_count, sizeof *tensors, by_offset);

    uint64_t end = 0;
    for (rq_tensor *tensor = tensors; tensor < last; tensor++) {
        const uint64_t offset = tensor->parts[0].offset, expected = rq_round_up(end, alignment);
        const uint64_t next = tensor + 1 < last ? tensor[1].parts[0].offset : data_size;
        if (offset != expected || offset > INT64_MAX)
            return rq_fail(error, "%s: its data %s", tensor->name,
                           offset < expected ? "overlaps another tensor's" : "follows a gap");
        if (!refuse_older_q2_0(tensor, next - offset, alignment, error))
            return false;
        end = offset + data_bytes(tensor);
        tensor->parts[0].offset += start;
    }
    return !end || rq_require_bytes(&header->file, start + end, true, error);
}

static bool read_header(rq_gguf_header *header, rq_arena *arena, rq_error *error) {
    rq_cursor cursor = {.file = &header->file};
    uint64_t counts[2];
    if (!read_version(&cursor, error) || !rq_cursor_take(&cursor, counts, sizeof counts, error))
        return false;
    if (counts[0] > MAX_TENSORS || counts[1] > MAX_VALUES)
        return rq_fail(error, "damaged, or past the limit of %d tensors and %d keys", MAX_TENSORS,
                       MAX_VALUES);
    header->tensor_count = counts[0];
    header->value_count = counts[1];
    if (!read_values(header, &cursor, arena, error) ||
        !(header->tensors = rq_arena_alloc(arena, counts[0], sizeof(rq_tensor), error)))
        return false;
    for (size_t i = 0; i < header->tensor_count; i++)
        if (!read_tensor(&header->tensors[i], &cursor, arena, error))
            return false;
    return place_tensors(header, cursor.at, error);
}

rq_gguf_header *rq_gguf_read_header(const char *path, rq_arena *arena, rq_error *error) {
    rq_gguf_header *header = rq_arena_alloc(arena, 1, sizeof *header, error);
    if (!header || !rq_file_stat(&header->file, path, error))
        return NULL;
    if (read_header(header, arena, error))
        return header;
    /* A failed read has named the file already. */
    if (!rq_starts_with(error->message, path) || error->message[strlen(path)] != ':')
        rq_error_prefix(error, "%s", path);
    return NULL;
}
