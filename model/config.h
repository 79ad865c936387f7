/* Hugging Face's config.json. Each function takes a NULL config. */
#pragma once

#include "base/json.h"

/* A setting of the language model: from `text_config` if it is there, else from the top. */
const cJSON *rq_config_get(const cJSON *config, const char *key);

/* The key by which a quantizer's settings add to what the model computes as it runs, so that the
 * weights alone are not the model. NULL if there is none. */
const char *rq_quantizer_addition(const cJSON *settings);

/* For a converted model, whose source's settings no reader looks at. */
bool rq_config_refuse_additions(const cJSON *config, rq_error *error);

/* A whole number from 1 to `limit`. A `fallback` of zero makes the key required. */
bool rq_config_size(const cJSON *config, const char *key, size_t fallback, size_t limit,
                    size_t *value, rq_error *error);

/* A finite number above zero. An absent key leaves `*value` as it is, which must be one too. */
bool rq_config_positive(const cJSON *config, const char *key, double *value, rq_error *error);

/* The tokens of a head that has rows for some only. All others get a logit of minus infinity. */
typedef struct rq_head_tokens {
    size_t count;
    uint32_t end_of_text, first_semantic;
} rq_head_tokens;

/* On success, every token lies in the vocabulary. */
bool rq_config_head_tokens(const cJSON *config, rq_head_tokens *tokens, rq_error *error);

static inline uint32_t rq_head_token(const rq_head_tokens *tokens, size_t row) {
    return row ? tokens->first_semantic + (uint32_t)row - 1 : tokens->end_of_text;
}
