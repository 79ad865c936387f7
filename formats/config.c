#include "formats/config.h"

#include <math.h>

const cJSON *rq_config_get(const cJSON *config, const char *key) {
    const cJSON *nested = rq_json_get(rq_json_get(config, "text_config"), key);
    return nested ? nested : rq_json_get(config, key);
}

const char *rq_config_architecture(const cJSON *config) {
    return cJSON_GetStringValue(rq_config_get(config, "model_type"));
}

bool rq_config_ties_embeddings(const cJSON *config) {
    return cJSON_IsTrue(rq_config_get(config, "tie_word_embeddings"));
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
