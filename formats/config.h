/* Hugging Face's config.json. Each function takes a NULL config. */
#pragma once

#include "base/json.h"

/* A setting of the language model: from `text_config` if it is there, else from the top. */
const cJSON *rq_config_get(const cJSON *config, const char *key);

/* The language model's `model_type`, or NULL. */
const char *rq_config_architecture(const cJSON *config);

bool rq_config_ties_embeddings(const cJSON *config);

/* A whole number from 1 to `limit`. A `fallback` of zero makes the key required. */
bool rq_config_size(const cJSON *config, const char *key, size_t fallback, size_t limit,
                    size_t *value, rq_error *error);

/* A finite number above zero. An absent key leaves `*value` as it is, which must be one too. */
bool rq_config_positive(const cJSON *config, const char *key, double *value, rq_error *error);
