/* Hugging Face's config.json. Each function takes a NULL config. */
#pragma once

#include "base/json.h"

/* A setting of the language model: from `text_config` if it is there, else from the top. */
const cJSON *rq_config_get(const cJSON *config, const char *key);

/* The language model's `model_type`, or NULL. */
const char *rq_config_architecture(const cJSON *config);

bool rq_config_ties_embeddings(const cJSON *config);
