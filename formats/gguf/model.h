/* What the parts of the GGUF reader share. */
#pragma once

#include "formats/checkpoint.h"
#include "formats/gguf/container.h"
#include "formats/gguf/conventions.h"

typedef struct rq_gguf_model {
    const rq_checkpoint *checkpoint;
    const rq_gguf_header *header;
    const char *architecture;
    const rq_gguf_family *family; /* NULL for an architecture whose names we keep */
    rq_gguf_sizes sizes;
    size_t layers; /* without those for multi-token prediction; zero if it does not say */
} rq_gguf_model;

/* The value under "ARCHITECTURE.key", or NULL. */
const rq_gguf_value *rq_gguf_setting(const rq_gguf_model *model, const char *key);

/* tensors.c: replaces the checkpoint's sorted, stored tensors with logical ones. */
bool rq_gguf_translate_tensors(rq_checkpoint *checkpoint, const rq_gguf_model *model,
                               rq_error *error);

/* Each makes one side file. The config needs the logical tensors. */
typedef bool rq_gguf_generator(const rq_gguf_model *model, rq_arena *arena, rq_side_file *file,
                               rq_error *error);
rq_gguf_generator rq_gguf_config, rq_gguf_generation_config, rq_gguf_tokenizer,
    rq_gguf_tokenizer_config, rq_gguf_chat_template;

/* The id under "tokenizer.ggml.ROLE_token_id", or -1 if that names no token. */
long rq_gguf_token_id(const rq_gguf_model *model, const char *role);

/* Adds bos_token_id and pad_token_id, where there are such tokens. */
void rq_gguf_add_token_ids(const rq_gguf_model *model, rq_json_builder *json);
