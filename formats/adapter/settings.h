/* adapter_config.json. */
#pragma once

#include "base/json.h"

/* Starts zeroed. */
typedef struct rq_lora_settings {
    cJSON *json;
    bool rank_stabilized, dora;
    struct rq_pattern_list *ranks, *alphas;
} rq_lora_settings;

/* Another kind of adapter is refused by name, and so is a setting that merging would not honour.
 * Call rq_lora_settings_free either way, before the arena is freed. */
bool rq_lora_settings_read(rq_lora_settings *settings, const char *path, rq_arena *arena,
                           rq_error *error);
void rq_lora_settings_free(rq_lora_settings *settings);

/* The rank of a module or a parameter, under PEFT's name for it, and what multiplies its B·A. */
bool rq_lora_scaling(const rq_lora_settings *settings, const char *name, size_t *rank, float *scale,
                     rq_error *error);

/* Whether target_parameters names it. */
bool rq_lora_targets_parameter(const rq_lora_settings *settings, const char *name);
