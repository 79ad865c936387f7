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

/* The path of one of the `count` shards that stand for `path`, which is itself the only one. */
const char *rq_gguf_shard_path(const char *path, size_t index, size_t count, rq_arena *arena,
                               rq_error *error);

/* Whether a file's name is a shard's, and whether it is one of those that stand for `whole`. */
bool rq_names_a_shard(const char *name);
bool rq_names_a_shard_of(const char *name, const char *whole);
