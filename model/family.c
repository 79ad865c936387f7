#include "model/family.h"

#include <string.h>

#include "model/config.h"
#include "model/families/decoder.h"

#define FAMILY(name) extern const rq_family rq_##name;
#include "model/families/list.h"
#undef FAMILY

const rq_family *const rq_families[] = {
#define FAMILY(name) &rq_##name,
#include "model/families/list.h"
    NULL,
};

static const char *model_type_of(const cJSON *config) {
    return cJSON_GetStringValue(rq_config_get(config, "model_type"));
}

static bool is_named(const char *type, const char *name) {
    return type && name && strcmp(type, name) == 0;
}

const rq_family *rq_family_of(const cJSON *config) {
    const char *type = model_type_of(config);
    for (const rq_family *const *family = rq_families; *family; family++)
        if (is_named(type, (*family)->model_type) || is_named(type, (*family)->wrapper) ||
            is_named(type, (*family)->synonym))
            return *family;
    return NULL;
}

const rq_naming *rq_naming_of(const cJSON *config) {
    const rq_family *family = rq_family_of(config);
    return family ? family->naming : &rq_decoder_naming;
}

const char *rq_config_architecture(const cJSON *config) {
    const rq_family *family = rq_family_of(config);
    const char *type = model_type_of(config);
    return family && is_named(type, family->synonym) ? family->model_type : type;
}

bool rq_config_ties_embeddings(const cJSON *config) {
    const cJSON *outer = rq_json_get(config, "tie_word_embeddings");
    const cJSON *inner = rq_config_get(config, "tie_word_embeddings");
    const rq_family *family = rq_family_of(config);
    return cJSON_IsTrue(outer) || cJSON_IsTrue(inner) ||
           (!outer && family && family->ties_embeddings);
}
