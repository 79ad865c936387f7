#include "model/config.h"

#include <math.h>
#include <string.h>

#include "base/arith.h"

const cJSON *rq_config_get(const cJSON *config, const char *key) {
    const cJSON *nested = rq_json_get(rq_json_get(config, "text_config"), key);
    return nested ? nested : rq_json_get(config, key);
}

const char *rq_quantizer_addition(const cJSON *settings) {
    static const char *const keys[] = {"transform_config", "rotation", "adapter"};
    for (size_t i = 0; i < RQ_COUNT(keys); i++) {
        const cJSON *item = rq_json_get(settings, keys[i]);
        if (item && (item->child || (cJSON_IsString(item) && *item->valuestring)))
            return keys[i];
    }
    return NULL;
}

bool rq_config_refuse_additions(const cJSON *config, rq_error *error) {
    const char *key = rq_quantizer_addition(rq_config_get(config, "quantization_config"));
    return !key || rq_fail(error,
                           "its weights need their quantizer's '%s', which requant lacks; start "
                           "from the unquantized model",
                           key);
}

bool rq_config_size(const cJSON *config, const char *key, size_t fallback, size_t limit,
                    size_t *value, rq_error *error) {
    const cJSON *item = rq_config_get(config, key);
    uint64_t number = fallback;
    if (!item && !fallback)
        return rq_fail(error, "it has no %s", key);
    if ((item && !rq_json_uint(item, &number)) || !number || number > limit)
        return rq_fail(error, "%s must be a whole number from 1 to %zu", key, limit);
    *value = number;
    return true;
}

bool rq_config_positive(const cJSON *config, const char *key, double *value, rq_error *error) {
    const cJSON *item = rq_config_get(config, key);
    if (item)
        *value = cJSON_GetNumberValue(item);
    return (isfinite(*value) && *value > 0) ||
           rq_fail(error, "%s must be a number above zero", key);
}

bool rq_config_head_tokens(const cJSON *config, rq_head_tokens *tokens, rq_error *error) {
    static const char *const keys[] = {"eos_token_id", "semantic_start_token_id",
                                       "semantic_end_token_id"};
    size_t vocabulary;
    if (!rq_config_size(config, "vocab_size", 0, INT32_MAX, &vocabulary, error))
        return false;
    uint64_t ids[3];
    for (size_t i = 0; i < 3; i++) {
        /* The language model may have an end of text of its own: take the one beside the range. */
        const cJSON *item = rq_json_get(config, keys[1]) ? rq_json_get(config, keys[i]) : NULL;
        if (!item)
            item = rq_config_get(config, keys[i]);
        if (cJSON_IsArray(item) && cJSON_GetArraySize(item) == 1)
            item = item->child;
        if (!rq_json_uint(item, &ids[i]) || ids[i] >= vocabulary)
            return rq_fail(error, "%s must be one token of the %zu", keys[i], vocabulary);
    }
    *tokens = (rq_head_tokens){ids[2] - ids[1] + 2, (uint32_t)ids[0], (uint32_t)ids[1]};
    return ids[1] <= ids[2] || rq_fail(error, "%s lies past %s", keys[1], keys[2]);
}
