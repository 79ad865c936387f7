#include "runtime/soundness.h"

#include <inttypes.h>
#include <string.h>

#include "formats/names.h"
#include "model/config.h"
#include "model/family.h"
#include "runtime/coverage.h"
#include "runtime/weights.h"
#include "text/tokenizer/check.h"

/* NULL where the config names none, and so means the usual one. */
static const char *class_of(const cJSON *config) {
    return cJSON_GetStringValue(cJSON_GetArrayItem(rq_json_get(config, "architectures"), 0));
}

/* These two take any family's class, since near relatives borrow each other's. */
static bool has_head(const char *class) {
    for (const rq_family *const *family = rq_families; class && *family; family++)
        if (strcmp(class, (*family)->model_class) == 0 ||
            rq_matches_any(class, (*family)->other_classes))
            return true;
    return !class;
}

static bool is_headless(const char *class) {
    for (const rq_family *const *family = rq_families; *family; family++)
        if (rq_matches_any(class, (const char *[]){"*For*Classification", "*ForQuestionAnswering",
                                                   (*family)->base_class, NULL}))
            return true;
    return false;
}

/* A family's config also serves draft models, code that comes with a model, and the language part
 * of other models. Their tensors are their own. */
static bool is_stock(const cJSON *config) {
    const char *class = class_of(config), *outer = rq_json_string(config, "model_type");
    const char *inner = cJSON_GetStringValue(rq_config_get(config, "model_type"));
    return outer && inner && rq_starts_with(inner, outer) && !rq_json_get(config, "auto_map") &&
           (has_head(class) || is_headless(class));
}

/* Mistral's consolidated file and a tower's own lie beside a config that is not about them. A name
 * with a wrapper's prefix before it still counts. */
static bool has_family_names(const rq_checkpoint *checkpoint) {
    const rq_naming *naming = rq_naming_of(checkpoint->config);
    for (size_t i = 0; i < checkpoint->tensor_count; i++) {
        const rq_tensor *tensor = &checkpoint->tensors[i];
        const char *inner = strstr(tensor->name, naming->prefix);
        const rq_module module = inner ? rq_parse_name(naming, inner).module : tensor->module;
        if (module == RQ_TOKEN_TABLE || rq_module_is_in_layer(module))
            return true;
    }
    return false;
}

/* EAGLE's draft models name the family's own class, and have this matrix before their layer. */
static bool is_draft(const rq_checkpoint *checkpoint) {
    return rq_checkpoint_find_logical(checkpoint, "fc.weight") ||
           rq_checkpoint_find_logical(checkpoint, "model.fc.weight");
}

/* Embedding models are saved from the base class, whatever their config names. */
static bool needs_head(const rq_checkpoint *checkpoint) {
    const rq_tensor *embedding = rq_checkpoint_find_logical(checkpoint, RQ_EMBEDDING_NAME);
    return has_head(class_of(checkpoint->config)) &&
           !(embedding && rq_starts_with(embedding->stored.name, "embed_tokens.")) &&
           !rq_names_contain(&checkpoint->side_files, "modules.json");
}

/* DeepSpeed leaves these where a sharded model is saved without being gathered. */
static bool refuse_placeholders(const rq_checkpoint *checkpoint, rq_error *error) {
    for (size_t i = 0; i < checkpoint->tensor_count; i++) {
        const rq_tensor *tensor = &checkpoint->tensors[i];
        if (rq_ends_with(tensor->name, ".weight") &&
            rq_shape_equal(&tensor->shape, &(rq_shape){1, {0}}))
            return rq_fail(error, "%s: %s has the shape [0]: its weights were not saved",
                           rq_tensor_path(tensor), tensor->name);
    }
    return true;
}

static bool check_family(const rq_checkpoint *checkpoint, uint64_t tokens, rq_error *error) {
    rq_architecture architecture;
    if (!is_stock(checkpoint->config) || !has_family_names(checkpoint) || is_draft(checkpoint) ||
        rq_has_other_layout(checkpoint) ||
        !rq_architecture_read_structure(&architecture, checkpoint->config, &(rq_error){0}))
        return true;
    if (!rq_weights_check(checkpoint, &architecture, needs_head(checkpoint), error))
        return false;
    return tokens <= architecture.vocabulary + architecture.family->spare_tokens ||
           rq_fail(error,
                   "%s: its tokenizer has %" PRIu64 " tokens, but its embedding has only %zu rows",
                   checkpoint->path, tokens, architecture.vocabulary);
}

bool rq_check_model(const rq_checkpoint *checkpoint, rq_error *error) {
    if (!checkpoint->config)
        return true;
    const rq_side_source sides = rq_checkpoint_sides(checkpoint);
    if (!rq_config_refuse_additions(checkpoint->config, error))
        return rq_fail_in_side_file(&sides, "config.json", error);
    rq_token_counts counts;
    return refuse_placeholders(checkpoint, error) && rq_tokenizer_check(&sides, &counts, error) &&
           check_family(checkpoint, rq_max(counts.own, counts.added), error);
}
