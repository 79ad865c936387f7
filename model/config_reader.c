#include "model/config_reader.h"

#include <math.h>
#include <string.h>

#include "base/arith.h"
#include "model/config.h"

size_t rq_read_size(rq_config_reader *config, const char *key, size_t usual, size_t limit) {
    size_t size = 1;
    config->failed =
        config->failed || !rq_config_size(config->json, key, usual, limit, &size, config->error);
    return size;
}

size_t rq_read_count(rq_config_reader *config, const char *key, size_t usual, size_t limit) {
    const cJSON *item = rq_config_get(config->json, key);
    uint64_t count = usual;
    if (item && (!rq_json_uint(item, &count) || count > limit))
        rq_refuse(config, "%s must be a whole number from 0 to %zu", key, limit);
    return config->failed ? 0 : count;
}

double rq_read_positive_in(rq_config_reader *config, const cJSON *object, const char *key,
                           double usual) {
    config->failed = config->failed || !rq_config_positive(object, key, &usual, config->error);
    return config->failed ? 1 : fmin(usual, 1e30); /* which a float holds */
}

double rq_read_positive(rq_config_reader *config, const char *key, double usual) {
    return rq_read_positive_in(config, config->json, key, usual);
}

bool rq_read_flag(const rq_config_reader *config, const char *key, bool usual) {
    const cJSON *item = rq_config_get(config->json, key);
    return item ? cJSON_IsTrue(item) : usual;
}

bool rq_is_null(const rq_config_reader *config, const char *key) {
    const cJSON *json = config->json;
    return !rq_config_get(json, key) &&
           (cJSON_GetObjectItemCaseSensitive(json, key) ||
            cJSON_GetObjectItemCaseSensitive(rq_json_get(json, "text_config"), key));
}

void rq_require_flag(rq_config_reader *config, const char *key, bool value) {
    const cJSON *places[] = {rq_json_get(config->json, key), rq_config_get(config->json, key)};
    for (size_t i = 0; i < RQ_COUNT(places); i++)
        if (cJSON_IsBool(places[i]) && cJSON_IsTrue(places[i]) != value)
            rq_refuse(config, "a model whose %s is %s converts, but does not run", key,
                      value ? "false" : "true");
}

void rq_require_text(rq_config_reader *config, const char *key, const char *value) {
    const cJSON *item = rq_config_get(config->json, key);
    if (item && !(cJSON_IsString(item) && strcmp(item->valuestring, value) == 0))
        rq_refuse(config, "a model whose %s is not '%s' converts, but does not run", key, value);
}

bool rq_read_layer_types(rq_config_reader *config, const char *type, size_t layers, bool *marked) {
    const cJSON *types = rq_config_get(config->json, "layer_types");
    const cJSON *item = cJSON_IsArray(types) ? types->child : NULL;
    for (size_t i = 0; types && i < layers; i++, item = item ? item->next : NULL) {
        const char *name = cJSON_GetStringValue(item);
        marked[i] = name && strcmp(name, type) == 0;
        if (!name)
            rq_refuse(config, "layer_types must name a type for each layer");
        else if (!marked[i] && strcmp(name, "full_attention") != 0)
            rq_refuse(config, "the layer type '%s' does not run", name);
    }
    return types;
}
