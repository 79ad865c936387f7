/* Which GGUF files make up one model. */
#pragma once

#include "formats/gguf/container.h"

typedef struct rq_gguf_shards {
    const char *directory;
    const char *name;         /* the file's, without its shard number and extension */
    rq_gguf_header **headers; /* the first has the model's metadata */
    size_t count;
} rq_gguf_shards;

/* `path` is a directory, a whole model or any one of its shards. */
bool rq_gguf_open_shards(rq_gguf_shards *shards, const char *path, rq_arena *arena,
                         rq_error *error);
