/* Where a GGUF may be written, and how it gets there. NAME.gguf stands for that file or for its
 * shards, NAME-00001-of-00003.gguf and so on, and a new model replaces either form. */
#pragma once

#include "formats/checkpoint.h"
#include "formats/output/staging.h"

/* The bytes after the header, which mark a shard as ours even once the first, with the record, is
 * gone. llama-quantize copies every key, so a mere flag would not do. Release 0.1.0 wrote no other
 * mark. */
#define RQ_GGUF_MARK_KEY "requant.export.data_bytes"

typedef struct rq_gguf_destination {
    const char *path;
    const rq_checkpoint *source;
    size_t shards; /* zero while that is not known */
    bool force;
} rq_gguf_destination;

/* What a shard is called in the hidden folder, where nothing must take it for a model. */
rq_label rq_gguf_staged_name(size_t shard);

/* Where a shard ends up. */
const char *rq_gguf_destination_path(const rq_gguf_destination *destination, size_t shard,
                                     rq_arena *arena, rq_error *error);

/* Succeeds if nothing is in the way or, with `force`, only what we wrote and is not the source. */
bool rq_gguf_destination_check(const rq_gguf_destination *destination, rq_error *error);

/* The rest need the hidden folder claimed. The first takes back the shards of a run that died while
 * it moved them in. The second is rq_staging_prepare_files, after the check. */
bool rq_gguf_destination_recover(const rq_gguf_destination *destination, rq_staging *staging,
                                 rq_error *error);
bool rq_gguf_destination_prepare(const rq_gguf_destination *destination, rq_staging *staging,
                                 const rq_names *kept, uint64_t bytes, rq_error *error);

/* One file replaces another in one step. Of shards, the first leaves first and arrives last, so
 * that no reader opens a mixture. */
bool rq_gguf_destination_commit(const rq_gguf_destination *destination, rq_staging *staging,
                                rq_error *error);
