#include "formats/packed/settings.h"

#include <string.h>
#include <strings.h>

#include "model/config.h"

/* A layout is named by any of these keys. Those that are not read often have the same tensor names
 * and shapes as one that is. */
static const char *const layout_keys[] = {"checkpoint_format", "format", "version"};

static const struct method {
    const char *name;
    const char *layouts[11]; /* none where the tensors' types tell */
} methods[] = {
    {"mlx", {0}},
    {"fp8", {0}},
    {"fbgemm_fp8", {0}},
    {"bsgemm-moe", {0}},
    {"mxfp8", {0}},
    {"mxfp4", {0}},
    {"modelopt", {0}},
    {"gptq", {"gptq", "gptq_v2"}},
    {"awq", {"gemm"}},
    {"compressed-tensors",
     {"dense", "naive-quantized", "int-quantized", "float-quantized", "pack-quantized",
      "nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized", "mixed-precision"}},
};

static bool refuse(const rq_parts *parts, const char *variant) {
    return rq_fail(parts->error,
                   "%s: quantized with %s%s%s%s, which this version does not read; start from the "
                   "unquantized checkpoint",
                   parts->checkpoint->path, parts->method, *variant ? " (" : "", variant,
                   *variant ? ")" : "");
}

static bool check_layout(const rq_parts *parts, const struct method *method,
                         const cJSON *settings) {
    for (size_t i = 0; method->layouts[0] && i < RQ_COUNT(layout_keys); i++) {
        const char *layout = rq_json_string(settings, layout_keys[i]);
        /* Only to AWQ is a version a layout. */
        if (!layout || (strcmp(layout_keys[i], "version") == 0 && strcmp(method->name, "awq") != 0))
            continue;
        const char *const *known = method->layouts;
        while (*known && strcasecmp(*known, layout) != 0)
            known++;
        if (!*known)
            return refuse(parts, layout);
    }
    return true;
}

static void add_side(rq_sides *sides, const cJSON *item) {
    uint64_t side;
    if (rq_json_uint(item, &side) && side && sides->count < RQ_MAX_SCHEMES)
        sides->sides[sides->count++] = side;
}

static void add_sides(rq_parts *parts, const cJSON *scheme) {
    const cJSON *block = rq_json_get(scheme, "weight_block_size");
    if (!block)
        block = rq_json_get(scheme, "block_structure");
    add_side(&parts->heights, cJSON_GetArrayItem(block, 0));
    add_side(&parts->groups, cJSON_GetArrayItem(block, 1));
    add_side(&parts->groups, rq_json_get(scheme, "group_size"));
    add_side(&parts->groups, rq_json_get(scheme, "q_group_size"));
}

static bool refuse_additions(const rq_parts *parts, const cJSON *settings) {
    const char *key = rq_quantizer_addition(settings);
    return !key || refuse(parts, key);
}

static bool read_method(rq_parts *parts, const struct method *method) {
    const cJSON *settings = parts->settings, *scheme;
    const cJSON *schemes = rq_json_get(settings, "config_groups");
    if (cJSON_IsTrue(rq_json_get(settings, "is_marlin_format")))
        return refuse(parts, "marlin");
    if (rq_json_string_is(settings, "backend", "llm-awq"))
        return refuse(parts, "llm-awq");
    if (!refuse_additions(parts, settings))
        return false;
    if (cJSON_GetArraySize(schemes) > RQ_MAX_SCHEMES)
        return refuse(parts, "more than 32 config_groups");
    add_sides(parts, settings);
    cJSON_ArrayForEach(scheme, rq_json_get(settings, "dynamic")) add_sides(parts, scheme);
    cJSON_ArrayForEach(scheme, schemes) {
        add_sides(parts, rq_json_get(scheme, "weights"));
        if (!check_layout(parts, method, scheme))
            return false;
    }
    return check_layout(parts, method, settings);
}

static const cJSON *section(const rq_parts *parts, const char *key) {
    const cJSON *item = rq_config_get(parts->checkpoint->config, key);
    return cJSON_IsObject(item) && item->child ? item : NULL;
}

static bool find_settings(rq_parts *parts, cJSON **file) {
    static const struct {
        const char *name, *method;
    } files[] = {{"quantize_config.json", "gptq"}, {"quant_config.json", "awq"}};
    /* mlx-lm's own key goes first: it may leave the source's quantization_config behind. */
    parts->settings = section(parts, "quantization");
    if (!rq_json_get(parts->settings, "group_size"))
        parts->settings = section(parts, "quantization_config");
    parts->method = rq_json_get(parts->settings, "group_size") ? "mlx" : "an unnamed method";
    for (size_t i = 0; !parts->settings && i < RQ_COUNT(files); i++) {
        if (!rq_json_load_optional(parts->checkpoint->directory, files[i].name, file, parts->error))
            return false;
        parts->settings = *file;
        parts->method = *file ? files[i].method : "";
    }
    if (rq_json_string(parts->settings, "quant_method"))
        parts->method = rq_json_string(parts->settings, "quant_method");
    return true;
}

/* GPTQModel reads its own file before the config. */
static bool check_own_file(const rq_parts *parts, cJSON **file) {
    if (*file || strcmp(parts->method, "gptq") != 0)
        return true;
    return rq_json_load_optional(parts->checkpoint->directory, "quantize_config.json", file,
                                 parts->error) &&
           refuse_additions(parts, *file);
}

bool rq_read_settings(rq_parts *parts, cJSON **file) {
    if (!find_settings(parts, file) || !check_own_file(parts, file))
        return false;
    if (strcmp(parts->method, "mlx") == 0)
        parts->checkpoint->format = "mlx";
    for (size_t i = 0; i < RQ_COUNT(methods); i++)
        if (strcmp(methods[i].name, parts->method) == 0)
            return read_method(parts, &methods[i]);
    return !parts->settings || refuse(parts, "");
}

const cJSON *rq_compressed_settings(const rq_checkpoint *checkpoint) {
    const cJSON *settings = rq_config_get(checkpoint->config, "quantization_config");
    const bool is_as_stored = strcmp(checkpoint->format, "safetensors") == 0;
    return is_as_stored && rq_json_string_is(settings, "quant_method", "compressed-tensors")
               ? settings
               : NULL;
}
