/* What the parts of the GGUF reader share. */
#pragma once

#include <string.h>

#include "formats/checkpoint.h"
#include "formats/gguf/behaviour.h"
#include "formats/gguf/conventions.h"

#define RQ_GGUF_POOLING_FOLDER "1_Pooling"

typedef struct rq_gguf_model {
    const rq_checkpoint *checkpoint;
    const rq_gguf_header *header;
    const char *architecture;
    const rq_family *family; /* NULL for an architecture whose names we keep */
    unsigned changes;        /* those of the family's that this file has */
    rq_gguf_sizes sizes;
    size_t layers; /* without those for multi-token prediction; zero if it does not say */

    /* Only for looking tensors up: as the file has them, and before their parts were joined. */
    rq_checkpoint stored, unjoined;
    bool has_parts;
} rq_gguf_model;

/* The value under "ARCHITECTURE.key", or NULL. */
const rq_gguf_value *rq_gguf_setting(const rq_gguf_model *model, const char *key);

rq_gguf_facts rq_gguf_facts_of(const rq_gguf_model *model);

/* rope.c: the config's keys for it, and whether they stand for this stored tensor. */
bool rq_gguf_add_rope_config(const rq_gguf_model *model, rq_json_builder *json, rq_arena *arena,
                             rq_error *error);
bool rq_gguf_is_rope_setting(const rq_gguf_model *model, const char *tensor);

/* config.c: copies a number or a flag, if the file has it. */
void rq_gguf_copy_setting(const rq_gguf_model *model, rq_json_builder *json, cJSON *parent,
                          rq_gguf_key key);

/* tensors.c: replaces the checkpoint's sorted, stored tensors with logical ones. */
bool rq_gguf_translate_tensors(rq_checkpoint *checkpoint, const rq_gguf_model *model,
                               rq_error *error);

enum { RQ_GGUF_MAX_PIECES = 3 };

typedef struct rq_gguf_found {
    const rq_tensor *tensors[RQ_GGUF_MAX_PIECES];
    size_t count;
    unsigned changes; /* that llama.cpp makes to them */
    bool is_unused;   /* there is none, since only llama.cpp has a matrix with these inputs */
} rq_gguf_found;

/* The logical tensors that a GGUF would hold under this name: several where it fuses them, or none.
 * The checkpoint may be of any format, and the model needs no header. */
bool rq_gguf_find_tensors(const rq_gguf_model *model, const char *name, rq_gguf_found *found,
                          rq_arena *arena, rq_error *error);

/* imatrix_match.c: what llama.cpp's converter would make of a checkpoint of any format. Outside a
 * family, names are kept. */
rq_gguf_model rq_gguf_model_for(const rq_checkpoint *source);

/* side_files.c: lists the side files, which are then made when they are read. */
bool rq_gguf_offer_side_files(rq_checkpoint *checkpoint, const rq_gguf_model *model,
                              rq_error *error);

/* Each makes one side file. The config needs the logical tensors. */
typedef bool rq_gguf_generator(const rq_gguf_model *model, rq_arena *arena, rq_side_file *file,
                               rq_error *error);
rq_gguf_generator rq_gguf_config, rq_gguf_generation_config, rq_gguf_tokenizer,
    rq_gguf_tokenizer_config, rq_gguf_modules, rq_gguf_pooling_config;

/* NULL unless the model makes one embedding of a text. */
const rq_gguf_pooling *rq_gguf_pooling_of(const rq_gguf_model *model);

/* The id under "tokenizer.ggml.ROLE_token_id", or -1 if that names no token. */
long rq_gguf_token_id(const rq_gguf_model *model, const char *role);

/* Adds bos_token_id and pad_token_id, where there are such tokens. */
void rq_gguf_add_token_ids(const rq_gguf_model *model, rq_json_builder *json);
