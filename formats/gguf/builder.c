#include "formats/gguf/builder.h"

#include <float.h>
#include <math.h>
#include <string.h>

enum { VERSION = 3, COUNTS_AT = 8, KEYS_AT = 24 };

static void put_u32(rq_gguf_builder *builder, uint32_t value) {
    fwrite(&value, sizeof value, 1, builder->stream);
}

static void put_u64(rq_gguf_builder *builder, uint64_t value) {
    fwrite(&value, sizeof value, 1, builder->stream);
}

bool rq_gguf_begin(rq_gguf_builder *builder, const char *architecture, rq_error *error) {
    *builder = (rq_gguf_builder){architecture, .alignment = RQ_GGUF_ALIGNMENT};
    if (!(builder->stream = open_memstream(&builder->data, &builder->size)))
        return rq_fail_memory(error);
    fputs("GGUF", builder->stream);
    put_u32(builder, VERSION);
    fwrite(builder->counts, sizeof builder->counts, 1, builder->stream);
    if (architecture)
        rq_gguf_add_text(builder, "general.architecture", architecture);
    return true;
}

void rq_gguf_put_text(rq_gguf_builder *builder, const char *text, size_t size) {
    put_u64(builder, size);
    fwrite(text, 1, size, builder->stream);
}

void rq_gguf_put_number(rq_gguf_builder *builder, rq_gguf_kind kind, double value) {
    if (kind == RQ_GGUF_BOOL)
        fputc(value != 0, builder->stream);
    else if (kind == RQ_GGUF_F32)
        fwrite(&(float){(float)fmin(value, FLT_MAX)}, sizeof(float), 1, builder->stream);
    else if (kind == RQ_GGUF_I32)
        put_u32(builder, (uint32_t)(int32_t)fmin(fmax(value, INT32_MIN), INT32_MAX));
    else if (kind == RQ_GGUF_U16)
        fwrite(&(uint16_t){(uint16_t)value}, sizeof(uint16_t), 1, builder->stream);
    else if (kind == RQ_GGUF_U64)
        put_u64(builder, (uint64_t)value);
    else
        put_u32(builder, (uint32_t)fmin(fmax(value, 0), UINT32_MAX));
}

static void add_key(rq_gguf_builder *builder, const char *key, rq_gguf_kind kind) {
    const char *prefix = *key == '.' && builder->architecture ? builder->architecture : "";
    put_u64(builder, strlen(prefix) + strlen(key));
    fprintf(builder->stream, "%s%s", prefix, key);
    put_u32(builder, kind);
    builder->counts[1]++;
}

void rq_gguf_add_number(rq_gguf_builder *builder, const char *key, rq_gguf_kind kind,
                        double value) {
    add_key(builder, key, kind);
    rq_gguf_put_number(builder, kind, value);
}

void rq_gguf_add_text(rq_gguf_builder *builder, const char *key, const char *text) {
    add_key(builder, key, RQ_GGUF_STRING);
    rq_gguf_put_text(builder, text, strlen(text));
}

void rq_gguf_add_array(rq_gguf_builder *builder, const char *key, rq_gguf_kind kind, size_t count) {
    add_key(builder, key, RQ_GGUF_ARRAY);
    put_u32(builder, kind);
    put_u64(builder, count);
}

void rq_gguf_add_keys(rq_gguf_builder *builder, const rq_gguf_keys *keys) {
    fwrite(keys->data, 1, keys->size, builder->stream);
    builder->counts[1] += keys->count;
}

bool rq_gguf_copy_key(rq_gguf_builder *builder, const rq_gguf_header *header,
                      const rq_gguf_value *value, rq_error *error) {
    if (value->is_array)
        rq_gguf_add_array(builder, value->key, value->kind, value->count);
    else
        add_key(builder, value->key, value->kind);
    char buffer[1 << 14];
    for (uint64_t done = 0; done < value->bytes; done += sizeof buffer) {
        const size_t size = rq_min(value->bytes - done, sizeof buffer);
        if (!rq_file_read(&header->file, value->offset + done, size, buffer, error))
            return false;
        fwrite(buffer, 1, size, builder->stream);
    }
    return true;
}

void rq_gguf_add_tensor(rq_gguf_builder *builder, const char *name, const rq_shape *shape,
                        unsigned type, uint64_t data_offset) {
    rq_gguf_put_text(builder, name, strlen(name));
    put_u32(builder, (uint32_t)shape->rank);
    for (int axis = shape->rank; axis-- > 0;)
        put_u64(builder, shape->dims[axis]);
    put_u32(builder, type);
    put_u64(builder, data_offset);
    builder->counts[0]++;
}

const void *rq_gguf_finish(rq_gguf_builder *builder, size_t *size, rq_arena *arena,
                           rq_error *error) {
    const bool written = !ferror(builder->stream);
    char *header = NULL;
    if (fclose(builder->stream) != 0 || !written || !builder->data) {
        rq_fail_memory(error);
    } else {
        *size = rq_round_up(builder->size, builder->alignment);
        memcpy(builder->data + COUNTS_AT, builder->counts, sizeof builder->counts);
        if ((header = rq_arena_alloc(arena, *size, 1, error)))
            memcpy(header, builder->data, builder->size);
    }
    free(builder->data);
    return header;
}

bool rq_gguf_finish_keys(rq_gguf_builder *builder, rq_gguf_keys *keys, rq_arena *arena,
                         rq_error *error) {
    const char *header = rq_gguf_finish(builder, &(size_t){0}, arena, error);
    if (header)
        *keys = (rq_gguf_keys){header + KEYS_AT, builder->size - KEYS_AT, builder->counts[1]};
    return header;
}
