/* A header's keys and values. */
#include <inttypes.h>
#include <math.h>
#include <stdio.h>
#include <string.h>

#include "formats/gguf/cursor.h"
#include "formats/mistakes.h"

/* A string takes at least its length. */
static const uint8_t item_bytes[RQ_GGUF_KIND_COUNT] = {1, 1, 2, 2, 4, 4, 4, 1, 8, 0, 8, 8, 8};

static bool skip(rq_cursor *cursor, uint64_t count, size_t size, rq_error *error) {
    if (count > RQ_GGUF_MAX_HEADER_BYTES || cursor->at + count * size > RQ_GGUF_MAX_HEADER_BYTES)
        return rq_fail(error, "damaged, or its header is past the limit of %s",
                       rq_size_label(RQ_GGUF_MAX_HEADER_BYTES).text);
    cursor->at += count * size;
    return rq_require_bytes(cursor->file, cursor->at, false, error);
}

bool rq_cursor_take(rq_cursor *cursor, void *data, size_t size, rq_error *error) {
    const uint64_t at = cursor->at;
    if (!skip(cursor, size, 1, error))
        return false;
    if (cursor->at > cursor->end) {
        cursor->start = at;
        cursor->end = rq_min(at + sizeof cursor->buffer, cursor->file->size);
        if (!rq_file_read(cursor->file, at, cursor->end - at, cursor->buffer, error))
            return false;
    }
    memcpy(data, cursor->buffer + (at - cursor->start), size);
    return true;
}

static bool is_text(const char *data, size_t size) {
    return !memchr(data, 0, size) && rq_utf8_valid_prefix(data, size) == size;
}

/* `*text` stays NULL for a string that is long or not text. */
static bool take_string(rq_cursor *cursor, const char **text, rq_arena *arena, rq_error *error) {
    uint64_t size;
    char data[RQ_GGUF_MAX_TEXT_BYTES];
    if (!rq_cursor_take(cursor, &size, sizeof size, error))
        return false;
    if (!text || size > sizeof data)
        return skip(cursor, size, 1, error);
    return rq_cursor_take(cursor, data, size, error) &&
           (!is_text(data, size) ||
            (*text = rq_arena_printf(arena, error, "%.*s", (int)size, data)));
}

const char *rq_cursor_name(rq_cursor *cursor, rq_arena *arena, rq_error *error) {
    const uint64_t at = cursor->at;
    const char *name = NULL;
    if (!take_string(cursor, &name, arena, error))
        return NULL;
    if (name && *name)
        return name;
    rq_fail(error, "damaged: the name at byte %" PRIu64 " is not 1 to %d bytes of UTF-8 text", at,
            RQ_GGUF_MAX_TEXT_BYTES);
    return NULL;
}

static double number_at(const void *bytes, rq_gguf_kind kind) {
    union {
        uint64_t u64;
        int64_t i64;
        int32_t i32;
        int16_t i16;
        int8_t i8;
        float f32;
        double f64;
    } item = {0};
    memcpy(&item, bytes, item_bytes[kind]);
    /* clang-format off */
    switch (kind) {
    case RQ_GGUF_I8:  return item.i8;
    case RQ_GGUF_I16: return item.i16;
    case RQ_GGUF_I32: return item.i32;
    case RQ_GGUF_I64: return (double)item.i64;
    case RQ_GGUF_F32: return item.f32;
    case RQ_GGUF_F64: return item.f64;
    default:          return (double)item.u64;
    }
    /* clang-format on */
}

static bool take_kind(rq_cursor *cursor, rq_gguf_kind *kind, rq_error *error) {
    uint32_t id;
    if (!rq_cursor_take(cursor, &id, sizeof id, error))
        return false;
    if (id >= RQ_GGUF_KIND_COUNT)
        return rq_fail(error, "its value has the unknown type %" PRIu32, id);
    *kind = id;
    return true;
}

static bool take_items(rq_cursor *cursor, rq_gguf_value *value, rq_arena *arena, rq_error *error) {
    if (value->kind == RQ_GGUF_ARRAY)
        return rq_fail(error, "arrays of arrays are not supported");
    if (value->kind == RQ_GGUF_STRING) {
        /* A count that their lengths alone rule out is refused without a walk. */
        if (!skip(cursor, value->count, item_bytes[RQ_GGUF_STRING], error))
            return false;
        cursor->at = value->offset;
        for (uint64_t i = 0; i < value->count; i++)
            if (!take_string(cursor, value->is_array ? NULL : &value->text, arena, error))
                return false;
        return true;
    }
    if (value->is_array)
        return skip(cursor, value->count, item_bytes[value->kind], error);
    uint8_t bytes[8];
    if (!rq_cursor_take(cursor, bytes, item_bytes[value->kind], error))
        return false;
    value->number = number_at(bytes, value->kind);
    return true;
}

bool rq_cursor_value(rq_cursor *cursor, rq_gguf_value *value, rq_arena *arena, rq_error *error) {
    *value = (rq_gguf_value){rq_cursor_name(cursor, arena, error), .number = NAN, .count = 1};
    if (!value->key)
        return false;
    bool ok = take_kind(cursor, &value->kind, error);
    value->is_array = value->kind == RQ_GGUF_ARRAY;
    if (value->is_array)
        ok = take_kind(cursor, &value->kind, error) &&
             rq_cursor_take(cursor, &value->count, sizeof value->count, error);
    value->offset = cursor->at;
    ok = ok && take_items(cursor, value, arena, error);
    value->bytes = cursor->at - value->offset;
    return ok || rq_fail_in(error, "%s", value->key);
}

const char *rq_gguf_text(const rq_gguf_value *value) {
    return value ? value->text : NULL;
}

size_t rq_gguf_size(const rq_gguf_value *value, size_t fallback) {
    if (!value)
        return fallback;
    const double number = value->number;
    return number >= 0 && number <= UINT32_MAX && number == floor(number) ? (size_t)number : 0;
}

double rq_gguf_decimal(const rq_gguf_value *value) {
    for (int digits = 1; value->kind == RQ_GGUF_F32 && digits < 9; digits++) {
        char text[32];
        snprintf(text, sizeof text, "%.*g", digits, value->number);
        if (strtof(text, NULL) == value->number)
            return strtod(text, NULL);
    }
    return value->number;
}

static char *load(const rq_gguf_header *header, const rq_gguf_value *value, bool strings,
                  rq_arena *arena, rq_error *error) {
    if ((value->kind == RQ_GGUF_STRING) != strings) {
        rq_fail(error, "%s: %s must hold %s", header->file.path, value->key,
                strings ? "text" : "numbers");
        return NULL;
    }
    char *bytes = rq_arena_alloc(arena, value->bytes, 1, error);
    return bytes && rq_file_read(&header->file, value->offset, value->bytes, bytes, error) ? bytes
                                                                                           : NULL;
}

const char **rq_gguf_load_strings(const rq_gguf_header *header, const rq_gguf_value *value,
                                  rq_arena *arena, rq_error *error) {
    char *at = load(header, value, true, arena, error);
    const char **strings = at ? rq_arena_alloc(arena, value->count, sizeof *strings, error) : NULL;
    /* Each string moves over its own length, which makes room for its terminator. */
    uint64_t size, left = value->bytes;
    for (size_t i = 0; strings && i < value->count && left >= sizeof size; i++) {
        memcpy(&size, at, sizeof size);
        left -= sizeof size;
        size = rq_min(size, left);
        memmove(at, at + sizeof size, size);
        at[size] = '\0';
        strings[i] = is_text(at, size) ? at : NULL;
        at += sizeof size + size;
        left -= size;
    }
    return strings;
}

double *rq_gguf_load_numbers(const rq_gguf_header *header, const rq_gguf_value *value,
                             rq_arena *arena, rq_error *error) {
    const char *bytes = load(header, value, false, arena, error);
    double *numbers = bytes ? rq_arena_alloc(arena, value->count, sizeof *numbers, error) : NULL;
    for (size_t i = 0; numbers && i < value->count; i++)
        numbers[i] = number_at(bytes + i * item_bytes[value->kind], value->kind);
    return numbers;
}
