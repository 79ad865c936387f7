/* The source's config.json, changed to describe the export. */
#pragma once

#include "convert/export/plan.h"

typedef struct rq_config_edit {
    rq_json_builder json; /* a source that has no config gives an empty one */
    cJSON *language;      /* the language model's part: text_config, or all of it */
} rq_config_edit;

/* Drops what the config said about the source's quantization, and sets its dtype. Call
 * rq_export_add_config either way. */
bool rq_config_begin(rq_config_edit *edit, const rq_export_plan *plan, rq_dtype dtype,
                     rq_error *error);

/* Removes a key, and gives it back for adding it anew. */
const char *rq_config_clear(cJSON *object, const char *key);

/* If all is `ok`, adds the config and the other side files. */
bool rq_export_add_config(rq_export_plan *plan, rq_config_edit *edit, bool ok, rq_error *error);

/* The floats that were asked for, else those that the source says it is or mostly has, else f16. */
rq_dtype rq_model_dtype(const rq_export_plan *plan);
