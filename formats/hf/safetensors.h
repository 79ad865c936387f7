/* The header of a safetensors file: a little-endian u64 length, then that much JSON. */
#pragma once

#include "base/file.h"
#include "base/json.h"
#include "quant/dtype.h"

enum { RQ_MAX_HEADER_BYTES = 100000000, RQ_MAX_NAME_BYTES = 1024 };

typedef struct rq_entry {
    const char *name;
    rq_dtype dtype;
    rq_shape shape;
    uint64_t offset, bytes; /* from the start of the file */
} rq_entry;

typedef struct rq_safetensors {
    rq_entry *entries; /* by name */
    size_t count;
    const cJSON *metadata;
    cJSON *json;
} rq_safetensors;

/* Trusts nothing: on success, each entry's size fits its shape, and together they cover the rest
 * of the file exactly. Call rq_safetensors_free either way. */
bool rq_safetensors_read(rq_safetensors *header, const rq_file *file, rq_error *error);
void rq_safetensors_free(rq_safetensors *header);

/* The entry named `name` followed by `suffix`, or NULL. */
const rq_entry *rq_safetensors_find(const rq_safetensors *header, const char *name,
                                    const char *suffix);

/* Adds it to a header, at this offset from the start of the data. */
void rq_entry_to_json(rq_json_builder *json, const rq_entry *entry, uint64_t data_offset);

/* Of a header with this JSON, with its length before it, and padded to a cache line. */
uint64_t rq_header_size(const char *text);
/* That header, padded to `size`. One that no reader would take is refused. */
char *rq_header_bytes(const char *text, uint64_t size, const char *path, rq_arena *arena,
                      rq_error *error);
