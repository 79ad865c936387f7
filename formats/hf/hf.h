/* Hugging Face checkpoints: one safetensors file, or shards with an index. */
#pragma once

#include "formats/checkpoint.h"

/* Fills in a checkpoint from its `path`. */
bool rq_hf_read(rq_checkpoint *checkpoint, rq_error *error);

/* Gives a checkpoint the name of its `directory`, and the side files that lie there. */
bool rq_hf_adopt_directory(rq_checkpoint *checkpoint, rq_error *error);

/* The files in a directory that make up one model. */
typedef struct rq_hf_files {
    rq_names shards;
    const char *index_path; /* NULL for a single file */
    cJSON *index;           /* the caller deletes it, after a failure too */
    const char *warning;    /* NULL, or what was passed over */
} rq_hf_files;

/* `chosen` is the file that the user or the config named, or NULL. `listing` is the directory's. */
bool rq_hf_find_files(rq_hf_files *files, rq_arena *arena, const char *directory,
                      const rq_names *listing, const char *chosen, rq_error *error);
