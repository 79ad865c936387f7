#include "formats/config.h"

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
