/* manifest.json: the one description of a converted directory. docs/format.md specifies it. */
#pragma once

#include "base/file.h"
#include "formats/stored.h"
#include "quant/stats.h"

#define RQ_MANIFEST_NAME "manifest.json"
#define RQ_GLOBALS_NAME "globals.safetensors"
/* The key in `__metadata__` that marks a safetensors file as ours. The others are tensors'. */
#define RQ_FILE_MARK "__requant__"

enum { RQ_FORMAT_VERSION = 1 };

typedef struct rq_listed_file {
    const char *name;
    uint64_t bytes, xxh3;
} rq_listed_file;

typedef struct rq_listed_tensor {
    const char *name, *file;
    rq_shape shape;
    rq_encoding encoding;
    uint64_t xxh3[RQ_MAX_PARTS];
    rq_stats stats; /* when read, only their ratio and the largest error are real */
    rq_stored stored;
} rq_listed_tensor;

typedef struct rq_manifest {
    bool compressed;
    const char *source_format, *source_name;
    uint64_t fingerprint;        /* of the source's weights */
    const char *preset, *method; /* the recipe is written, and not read back */
    const char *const *rules;
    size_t rule_count;
    uint64_t calibration_xxh3, calibration_tokens, calibration_window; /* zeros without a text */
    uint64_t own_tokens;   /* those of the text that the model wrote */
    uint64_t imatrix_xxh3; /* zero without an importance matrix */
    rq_listed_file *files; /* by name */
    size_t file_count;
    rq_listed_tensor *tensors; /* when read: by file */
    size_t tensor_count;
} rq_manifest;

/* Everything is allocated in `arena`. On success, each tensor's file is among `files`. */
bool rq_manifest_read(rq_manifest *manifest, rq_arena *arena, const char *path, rq_error *error);
/* Both sort `files`, and the second syncs what it writes. */
char *rq_manifest_text(rq_manifest *manifest, rq_arena *arena, rq_error *error);
bool rq_manifest_write(rq_manifest *manifest, const char *path, rq_error *error);

/* The sum of its files' sizes. */
uint64_t rq_manifest_file_bytes(const rq_manifest *manifest);

/* The look-ups below need the order that reading gives. */
void rq_manifest_sort_tensors(rq_manifest *manifest);
/* Each is NULL where there is none. `like` gives a file and a name. */
const rq_listed_file *rq_manifest_find_file(const rq_manifest *manifest, const char *name);
const rq_listed_tensor *rq_manifest_find_tensor(const rq_manifest *manifest,
                                                const rq_listed_tensor *like);
/* The run of tensors that a file holds. */
const rq_listed_tensor *rq_manifest_tensors_in(const rq_manifest *manifest, const char *file,
                                               size_t *count);

/* What a file's `__metadata__` says of a tensor: "int4:g64 [1536, 576]". */
rq_label rq_metadata_label(rq_encoding encoding, const rq_shape *shape);
