#include "formats/hf/safetensors.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/arith.h"
#include "formats/mistakes.h"
#include "formats/tensor_json.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "tensors are used as they are stored");

enum { LENGTH_BYTES = sizeof(uint64_t), HEADER_ALIGNMENT = 64 };

void rq_entry_to_json(rq_json_builder *json, const rq_entry *entry, uint64_t data_offset) {
    cJSON *item = rq_json_add_object(json, json->root, entry->name);
    rq_json_add_string(json, item, "dtype", rq_dtype_name(entry->dtype));
    rq_shape_to_json(json, item, &entry->shape);
    cJSON *offsets = rq_json_add_array(json, item, "data_offsets");
    rq_json_add_uint(json, offsets, NULL, data_offset);
    rq_json_add_uint(json, offsets, NULL, data_offset + entry->bytes);
}

uint64_t rq_header_size(const char *text) {
    return rq_round_up(LENGTH_BYTES + strlen(text), HEADER_ALIGNMENT);
}

char *rq_header_bytes(const char *text, uint64_t size, const char *path, rq_arena *arena,
                      rq_error *error) {
    const uint64_t length = size - LENGTH_BYTES;
    if (length > RQ_MAX_HEADER_BYTES) {
        rq_fail(error, "%s: too many tensors for one header", rq_path_name(path));
        return NULL;
    }
    char *header = rq_json_check_limits(text, strlen(text), path, error)
                       ? rq_arena_printf(arena, error, "%8s%-*s", "", (int)length, text)
                       : NULL;
    if (header)
        memcpy(header, &length, LENGTH_BYTES);
    return header;
}

static bool parse_entry(rq_entry *entry, const cJSON *json, uint64_t data_start, rq_error *error) {
    const size_t length = strlen(entry->name);
    if (length > RQ_MAX_NAME_BYTES)
        return rq_fail(error, "its name is past the limit of %d bytes", RQ_MAX_NAME_BYTES);
    if (rq_utf8_valid_prefix(entry->name, length) < length)
        return rq_fail(error, "its name is not UTF-8 text");

    const char *dtype = rq_json_string(json, "dtype");
    if (!dtype || !rq_dtype_parse(dtype, &entry->dtype))
        return rq_fail(error, "unknown dtype '%s'", dtype ? dtype : "");
    if (!rq_shape_from_json(rq_json_get(json, "shape"), &entry->shape, error))
        return false;

    const cJSON *offsets = rq_json_get(json, "data_offsets");
    uint64_t begin, end;
    if (!cJSON_IsArray(offsets) || cJSON_GetArraySize(offsets) != 2 ||
        !rq_json_uint(offsets->child, &begin) || !rq_json_uint(offsets->child->next, &end) ||
        end < begin)
        return rq_fail(error, "its data_offsets are impossible");
    entry->offset = data_start + begin;
    entry->bytes = end - begin;
    if (entry->bytes * 8 != rq_shape_count(&entry->shape) * rq_dtype_bits(entry->dtype))
        return rq_fail(error, "%" PRIu64 " bytes do not fit %s %s", entry->bytes, dtype,
                       rq_shape_label(&entry->shape).text);
    return true;
}

static int by_offset(const void *left, const void *right) {
    const rq_entry *a = left, *b = right;
    if (a->offset != b->offset)
        return a->offset < b->offset ? -1 : 1;
    return (a->bytes > b->bytes) - (a->bytes < b->bytes);
}

static int by_name(const void *a, const void *b) {
    return strcmp(((const rq_entry *)a)->name, ((const rq_entry *)b)->name);
}

static bool check_coverage(rq_safetensors *header, const rq_file *file, uint64_t data_start,
                           rq_error *error) {
    qsort(header->entries, header->count, sizeof(rq_entry), by_offset);
    uint64_t end = data_start;
    for (const rq_entry *entry = header->entries; entry < header->entries + header->count;
         entry++) {
        if (entry->offset != end)
            return rq_fail(error, "%s: %s: its data %s", file->path, entry->name,
                           entry->offset < end ? "overlaps another tensor's" : "follows a gap");
        end += entry->bytes;
    }
    if (!rq_require_bytes(file, end, true, error))
        return rq_fail_in(error, "%s", file->path);
    if (end < file->size)
        return rq_fail(error, "%s: it has %" PRIu64 " bytes, but its tensors end at %" PRIu64,
                       file->path, file->size, end);
    return true;
}

static bool parse_entries(rq_safetensors *header, const rq_file *file, uint64_t data_start,
                          rq_error *error) {
    header->metadata = rq_json_get(header->json, "__metadata__");
    header->entries = calloc((size_t)cJSON_GetArraySize(header->json) + 1, sizeof(rq_entry));
    if (!header->entries)
        return rq_fail_memory(error);
    for (const cJSON *item = header->json->child; item; item = item->next) {
        if (strcmp(item->string, "__metadata__") == 0)
            continue;
        rq_entry *entry = &header->entries[header->count++];
        entry->name = item->string;
        if (!parse_entry(entry, item, data_start, error))
            return rq_fail_in(error, "%s: %.200s", file->path, entry->name);
    }
    if (!check_coverage(header, file, data_start, error))
        return false;
    qsort(header->entries, header->count, sizeof(rq_entry), by_name);
    for (size_t i = 1; i < header->count; i++)
        if (by_name(&header->entries[i - 1], &header->entries[i]) == 0)
            return rq_fail(error, "%s: %s is listed twice", file->path, header->entries[i].name);
    return true;
}

static bool read_length(const rq_file *file, uint64_t *length, rq_error *error) {
    char start[64] = {0};
    if (!rq_file_read(file, 0, rq_min(file->size, sizeof start - 1), start, error))
        return false;
    if (!rq_require_bytes(file, LENGTH_BYTES + strlen("{}"), false, error))
        return rq_fail_in(error, "%s", file->path);
    memcpy(length, start, LENGTH_BYTES);
    if (start[LENGTH_BYTES] != '{')
        return rq_fail(error, "%s: %s", file->path,
                       rq_mistaken_for(start, "not a safetensors file"));
    if (*length > RQ_MAX_HEADER_BYTES)
        return rq_fail(error, "%s: a header of %" PRIu64 " bytes is past the limit of %d",
                       file->path, *length, RQ_MAX_HEADER_BYTES);
    return rq_require_bytes(file, LENGTH_BYTES + *length, false, error) ||
           rq_fail_in(error, "%s", file->path);
}

bool rq_safetensors_read(rq_safetensors *header, const rq_file *file, rq_error *error) {
    *header = (rq_safetensors){0};
    uint64_t length;
    if (!read_length(file, &length, error))
        return false;
    rq_arena scratch = {0};
    char *text = rq_arena_alloc(&scratch, length, 1, error);
    if (text && rq_file_read(file, LENGTH_BYTES, length, text, error))
        header->json = rq_json_parse(text, length, file->path, error);
    rq_arena_free(&scratch);
    return header->json && parse_entries(header, file, LENGTH_BYTES + length, error);
}

void rq_safetensors_free(rq_safetensors *header) {
    free(header->entries);
    cJSON_Delete(header->json);
    *header = (rq_safetensors){0};
}

const rq_entry *rq_safetensors_find(const rq_safetensors *header, const char *name,
                                    const char *suffix) {
    char full[RQ_MAX_NAME_BYTES + 2]; /* a name that is cut short here is too long to be found */
    snprintf(full, sizeof full, "%s%s", name, suffix);
    return bsearch(&(rq_entry){.name = full}, header->entries, header->count, sizeof(rq_entry),
                   by_name);
}
