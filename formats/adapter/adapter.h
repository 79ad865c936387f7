/* A PEFT adapter's folder: how it is told from a model, and what it holds. */
#pragma once

#include "formats/adapter/settings.h"
#include "formats/checkpoint.h"

#define RQ_ADAPTER_CONFIG "adapter_config.json"
#define RQ_ADAPTER_WEIGHTS "adapter_model.safetensors"

/* Starts zeroed. */
typedef struct rq_adapter {
    rq_lora_settings settings;
    /* Its tensors have PEFT's names, less "base_model.model.". What a copy of one points to lies in
     * the arena that was given to rq_adapter_read. */
    rq_checkpoint folder;
    const char *config_path;
} rq_adapter;

/* `path` is the folder, or one of its two files. Call rq_adapter_close either way. */
bool rq_adapter_read(rq_adapter *adapter, const char *path, rq_arena *arena, rq_error *error);
void rq_adapter_close(rq_adapter *adapter);

/* The absolute path of the file of weights that rq_adapter_read would take. */
const char *rq_adapter_file(const char *path, rq_arena *arena, rq_error *error);

/* Where `path` is an adapter's folder that holds no model, this finds the base that its config
 * names. Otherwise it sets `*base` to NULL. */
bool rq_adapter_find_base(const char *path, const char **base, rq_arena *arena, rq_error *error);

/* Whether transformers would load an adapter from the model's own folder. */
bool rq_adapter_lies_beside(const rq_checkpoint *model, bool *found, rq_error *error);

/* Refuses an adapter's file that has been opened as a model. */
bool rq_refuse_lone_adapter(const rq_checkpoint *checkpoint, rq_error *error);
