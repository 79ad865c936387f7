/* What a GGUF says of its own making: the recipe, each tensor's error, and the hashes of all of it.
 * The first shard holds these keys. docs/format.md specifies them. */
#pragma once

#include "formats/checkpoint.h"
#include "formats/gguf/builder.h"
#include "formats/gguf/passages.h"
#include "formats/gguf/shards.h"
#include "quant/stats.h"

/* What is zero or NULL is left out. No string may hold a path. */
typedef struct rq_gguf_recipe {
    const char *tool;            /* "requant-convert" */
    const char *source;          /* the checkpoint's name */
    const char *preset, *method; /* as the options spell them */
    const char *dtype;           /* an export's, likewise */
    rq_names rules;              /* the user's, and not those that a budget adds */
    uint64_t target_bytes;
    uint64_t fitted;   /* 1 where the types filled some other size, and the preset is the nearest */
    uint64_t adapters; /* how many were merged */
    uint64_t fingerprint; /* of the source's weights */
    uint64_t calibration_xxh3, calibration_tokens, calibration_window;
    uint64_t own_tokens;  /* those of the text that the model wrote */
    rq_passages passages; /* of the calibration text; written where that has tokens */
    uint64_t imatrix_xxh3;
} rq_gguf_recipe;

/* Adds the record, with room for what is not known yet. Its keys must be the first shard's last.
 * Their size depends on which of the recipe's numbers are zero, and not on their values. */
void rq_gguf_reserve_record(rq_gguf_builder *builder, const rq_gguf_recipe *recipe,
                            size_t tensor_count, size_t shard_count);

/* Fills that room in files that are otherwise finished, and syncs the first. It may be done again.
 * `stats` and `xxh3` have an item for each tensor, in the files' order. A hash is of the tensor's
 * bytes without padding. With a NULL `xxh3`, the tensors are read back for it. */
bool rq_gguf_seal(const char *const *paths, size_t shard_count, const rq_stats *stats,
                  const uint64_t *xxh3, rq_error *error);

/* Whether a key belongs to a record, this release's or an earlier one's. */
bool rq_gguf_is_record_key(const char *key);

typedef struct rq_gguf_record {
    rq_gguf_shards shards;
    const char *version; /* requant's; NULL where the file has no record */
    rq_gguf_recipe recipe;
    /* Whether each header is as it was sealed. Other programs copy a record into their output, and
     * it then describes their input. The tensors' bytes are left to rq_verify_files. */
    bool is_current;
    const rq_stats *stats; /* in the files' order; NULL unless it is current */
} rq_gguf_record;

/* `path` is as for rq_gguf_open_shards. A record that is malformed counts as not current. */
bool rq_gguf_read_record(rq_gguf_record *record, const char *path, rq_arena *arena,
                         rq_error *error);
/* The same for a checkpoint of any format. One with an adapter merged into it has none. */
bool rq_gguf_record_of(rq_gguf_record *record, const rq_checkpoint *checkpoint, rq_arena *arena,
                       rq_error *error);

/* The error of the stored tensor that one of the same file's logical tensors comes from, or NULL.
 * Only its ratio and its largest error are real. */
const rq_stats *rq_gguf_recorded_error(const rq_gguf_record *record, const rq_tensor *tensor);

/* The tensor with the lowest recorded ratio; NULL if none has an error. */
const rq_tensor *rq_gguf_worst_recorded(const rq_gguf_record *record, const rq_checkpoint *model);

/* Adds `record`, unless there is none. */
void rq_gguf_record_to_json(rq_json_builder *json, cJSON *parent, const rq_gguf_record *record);

/* The options that round as the recipe did, each after a space. The record has no paths, so words
 * in capitals stand for the user's files. */
rq_label rq_gguf_rounding_options(const rq_gguf_recipe *recipe);

/* "requant-convert 0.2.0, preset Q4_K_M, calibrated on 8192 tokens" */
rq_label rq_gguf_record_label(const rq_gguf_record *record);
