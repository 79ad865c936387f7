/* Builds the header of a GGUF file in memory: first its values, then its tensors. */
#pragma once

#include <stdio.h>

#include "formats/gguf/container.h"

enum { RQ_GGUF_ALIGNMENT = 32 };

/* It must not move. A failure to write surfaces in rq_gguf_finish. */
typedef struct rq_gguf_builder {
    const char *architecture; /* goes before a key that starts with a dot */
    size_t alignment;         /* of the data, where that is not the usual */
    FILE *stream;
    char *data;
    size_t size;
    uint64_t counts[2]; /* of tensors, and of values */
} rq_gguf_builder;

/* Keys and their values, as a header holds them. */
typedef struct rq_gguf_keys {
    const void *data;
    size_t size, count;
} rq_gguf_keys;

/* On success, call one of the two that finish. A NULL `architecture` adds no key. */
bool rq_gguf_begin(rq_gguf_builder *builder, const char *architecture, rq_error *error);

/* Numbers are u16, u32, i32, u64, f32 or bool. */
void rq_gguf_add_number(rq_gguf_builder *builder, const char *key, rq_gguf_kind kind, double value);
void rq_gguf_add_text(rq_gguf_builder *builder, const char *key, const char *text);

/* Follow it with `count` items. */
void rq_gguf_add_array(rq_gguf_builder *builder, const char *key, rq_gguf_kind kind, size_t count);
void rq_gguf_put_number(rq_gguf_builder *builder, rq_gguf_kind kind, double value);
void rq_gguf_put_text(rq_gguf_builder *builder, const char *text, size_t size);

void rq_gguf_add_keys(rq_gguf_builder *builder, const rq_gguf_keys *keys);
/* One of another file's keys, byte for byte. */
bool rq_gguf_copy_key(rq_gguf_builder *builder, const rq_gguf_header *header,
                      const rq_gguf_value *value, rq_error *error);

void rq_gguf_add_tensor(rq_gguf_builder *builder, const char *name, const rq_shape *shape,
                        unsigned type, uint64_t data_offset);

/* The header, padded to where the data starts. */
const void *rq_gguf_finish(rq_gguf_builder *builder, size_t *size, rq_arena *arena,
                           rq_error *error);
/* Only its keys, for rq_gguf_add_keys. It has no tensors. */
bool rq_gguf_finish_keys(rq_gguf_builder *builder, rq_gguf_keys *keys, rq_arena *arena,
                         rq_error *error);
