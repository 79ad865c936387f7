#include "model/gguf_family.h"

#include <math.h>

#include "base/arith.h"

double rq_gguf_fact_at(const rq_gguf_facts *facts, const char *key, size_t layer) {
    return facts->number(facts->file, key, layer);
}

double rq_gguf_fact(const rq_gguf_facts *facts, const char *key) {
    return rq_gguf_fact_at(facts, key, 0);
}

double rq_gguf_fact_or(const rq_gguf_facts *facts, const char *key, double usual) {
    const double number = rq_gguf_fact(facts, key);
    return isnan(number) ? usual : number;
}

void rq_gguf_add_entries(rq_gguf_entries *entries, const rq_gguf_entry *more) {
    for (size_t i = 0; more->key && i + 1 < RQ_COUNT(entries->rows); i++)
        if (!entries->rows[i].key)
            entries->rows[i] = *more++;
}

void rq_config_drop(rq_json_builder *config, const char *key) {
    cJSON_DeleteItemFromObjectCaseSensitive(config->root, key);
}

void rq_config_put(rq_json_builder *config, const char *key, double number) {
    rq_config_drop(config, key);
    rq_json_add_number(config, config->root, key, number);
}

void rq_config_rule_out_usual_tokens(rq_json_builder *config) {
    if (!rq_json_get(config->root, "pad_token_id"))
        rq_json_add_string(config, config->root, "pad_token_id", NULL);
}

void rq_config_part_ropes(rq_json_builder *config, double full_theta, double sliding_theta) {
    cJSON *by_type = rq_json_add_object(config, config->root, "rope_parameters");
    cJSON *full = cJSON_DetachItemFromObjectCaseSensitive(config->root, "rope_scaling");
    if (!full) {
        full = rq_json_add_object(config, by_type, "full_attention");
        rq_json_add_string(config, full, "rope_type", "default");
    } else if (!cJSON_AddItemToObjectCS(by_type, "full_attention", full)) {
        cJSON_Delete(full);
        return;
    }
    rq_json_add_float(config, full, "rope_theta", full_theta);
    cJSON *sliding = rq_json_add_object(config, by_type, "sliding_attention");
    rq_json_add_string(config, sliding, "rope_type", "default");
    rq_json_add_float(config, sliding, "rope_theta", sliding_theta);
    rq_config_drop(config, "rope_theta");
}
