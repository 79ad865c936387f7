/* Walks a GGUF header through a small buffer, never past the end of the file. See metadata.c. */
#pragma once

#include "formats/gguf/container.h"

enum { RQ_GGUF_MAX_HEADER_BYTES = 256 << 20, RQ_GGUF_MAX_TEXT_BYTES = 256 };

typedef struct rq_cursor {
    const rq_file *file;
    uint64_t at;
    uint64_t start, end; /* of what the buffer holds */
    uint8_t buffer[32 << 10];
} rq_cursor;

/* `size` is at most the buffer's. */
bool rq_cursor_take(rq_cursor *cursor, void *data, size_t size, rq_error *error);

/* A key or a tensor's name. */
const char *rq_cursor_name(rq_cursor *cursor, rq_arena *arena, rq_error *error);

/* Reads a key and its value. Messages leave the file's path to the caller. */
bool rq_cursor_value(rq_cursor *cursor, rq_gguf_value *value, rq_arena *arena, rq_error *error);
