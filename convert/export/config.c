#include "convert/export/config.h"

#include <math.h>
#include <string.h>

#include "convert/export/llama3.h"
#include "formats/tied.h"
#include "model/config.h"

static const char *const dtype_keys[] = {"dtype", "torch_dtype"};
static const char *const dtype_names[] = {
    [RQ_F32] = "float32", [RQ_F16] = "float16", [RQ_BF16] = "bfloat16"};

rq_dtype rq_model_dtype(const rq_export_plan *plan) {
    const rq_checkpoint *source = plan->source;
    if (plan->floats.codec)
        return plan->floats.option;
    for (size_t key = 0; key < RQ_COUNT(dtype_keys); key++) {
        const char *name = cJSON_GetStringValue(rq_config_get(source->config, dtype_keys[key]));
        for (rq_dtype dtype = 0; name && dtype < RQ_COUNT(dtype_names); dtype++)
            if (strcmp(name, dtype_names[dtype]) == 0)
                return dtype;
    }
    const rq_tensor *largest = source->tensors;
    for (size_t i = 0; i < source->tensor_count; i++)
        if (rq_shape_count(&source->tensors[i].shape) > rq_shape_count(&largest->shape))
            largest = &source->tensors[i];
    return !rq_tensor_is_quantized(largest) && rq_encoding_is_writable(largest->encoding)
               ? largest->encoding.option
               : RQ_F16;
}

const char *rq_config_clear(cJSON *object, const char *key) {
    while (cJSON_GetObjectItemCaseSensitive(object, key))
        cJSON_DeleteItemFromObjectCaseSensitive(object, key);
    return key;
}

/* Transformers has given the dtype two names, and gives each tower its own. */
static void update_section(rq_json_builder *json, cJSON *section, rq_dtype dtype) {
    rq_config_clear(section, "quantization");
    rq_config_clear(section, "quantization_config");
    for (size_t i = 0; i < RQ_COUNT(dtype_keys); i++)
        if (section == json->root || rq_json_get(section, dtype_keys[i]))
            rq_json_add_string(json, section, rq_config_clear(section, dtype_keys[i]),
                               dtype_names[dtype]);
}

bool rq_config_begin(rq_config_edit *edit, const rq_export_plan *plan, rq_dtype dtype,
                     rq_error *error) {
    const rq_checkpoint *source = plan->source;
    const rq_side_source sides = plan->carried.source;
    rq_side_file file = {.data = "{}", .size = 2};
    *edit = (rq_config_edit){0};
    rq_second_head head;
    if ((source->config && !rq_names_contain(&sides.withheld, "config.json") &&
         !rq_side_read(&sides, "config.json", RQ_MAX_JSON_BYTES, plan->arena, &file, error)) ||
        !(file.data || rq_fail(error, "%s: it has gone", file.path)) ||
        !(edit->json.root = rq_json_parse_verbatim(file.data, file.size, file.path, error)) ||
        !rq_find_second_head(source, &head, error))
        return false;
    cJSON *root = edit->language = edit->json.root;
    update_section(&edit->json, root, dtype);
    for (cJSON *section = root->child; section; section = section->next) {
        if (!cJSON_IsObject(section) || !rq_ends_with(section->string, "_config"))
            continue;
        update_section(&edit->json, section, dtype);
        if (strcmp(section->string, "text_config") == 0)
            edit->language = section;
    }
    if (head.tensor && !head.repeats) {
        const char *key = "tie_word_embeddings";
        rq_json_add_bool(&edit->json, root, rq_config_clear(root, key), false);
        rq_json_add_bool(&edit->json, edit->language, rq_config_clear(edit->language, key), false);
    }
    return rq_restore_llama3(edit, source, error);
}

bool rq_export_add_config(rq_export_plan *plan, rq_config_edit *edit, bool ok, rq_error *error) {
    /* A lone file of tensors has no config, and needs none unless it is quantized. */
    if (!ok || (!plan->source->config && !rq_json_get(edit->json.root, "quantization_config"))) {
        cJSON_Delete(edit->json.root);
        return ok && rq_export_add_side_files(plan, error);
    }
    return rq_export_add_json(plan, "config.json", &edit->json, error) &&
           rq_export_add_side_files(plan, error);
}
