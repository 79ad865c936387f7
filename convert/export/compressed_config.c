/* The quantization_config. It names modules, which each engine has under prefixes of its own. */
#include <stdio.h>
#include <string.h>

#include "convert/export/compressed.h"
#include "formats/names.h"
#include "quant/float/fp8.h"

#define EXPERTS "re:.*\\.experts(\\.|$)"
#define ROUTERS "re:.*\\.(gate|router)$"

/* Three kinds of integers in three groups, and two each of FP8 and FP4. */
enum { MAX_SCHEMES = 13 };

struct groups {
    rq_scheme schemes[MAX_SCHEMES];
    rq_names targets[MAX_SCHEMES], ignored;
    size_t count;
};

static rq_names *list_for(struct groups *groups, rq_scheme scheme) {
    if (scheme.kind == RQ_SCHEME_FLOATS)
        return &groups->ignored;
    size_t i = 0;
    while (i < groups->count && !rq_scheme_equal(groups->schemes[i], scheme))
        i++;
    groups->count = rq_max(groups->count, i + 1);
    groups->schemes[i] = scheme;
    return &groups->targets[i];
}

static const char *module_of(const rq_tensor *tensor, bool nested, rq_arena *arena,
                             rq_error *error) {
    if (rq_role_of(tensor) == RQ_EXPERT)
        return EXPERTS;
    const char *name = tensor->name, *prefix = "";
    if (nested) {
        name = rq_after_language_prefix(name);
        prefix = "re:" RQ_LANGUAGE_PREFIX;
    } else if (rq_starts_with(tensor->stored.name, RQ_LAYER_PREFIX)) {
        name = tensor->stored.name;
    } else if (strcmp(name, tensor->stored.name) != 0 || rq_starts_with(name, "h.")) {
        /* It was saved without a head, and has a prefix if it is loaded with one. */
        name = tensor->stored.name;
        prefix = "re:(\\w+\\.)?";
    }
    return rq_arena_printf(arena, error, "%s%.*s%s", prefix,
                           (int)(strlen(name) - strlen(".weight")), name, *prefix ? "$" : "");
}

/* One pattern ignores all that lies outside the layers, even a tied head, which has no tensor. */
static bool list_modules(struct groups *groups, const rq_export_plan *plan,
                         const rq_scheme *schemes, rq_error *error) {
    const rq_checkpoint *source = plan->source;
    rq_arena *arena = plan->arena;
    const bool nested = rq_has_towers(source);
    bool ok = rq_names_add(&groups->ignored, arena, "lm_head", error) &&
              rq_names_add(&groups->ignored, arena, ROUTERS, error) &&
              rq_names_add(
                  &groups->ignored, arena,
                  nested ? "re:(?!" RQ_LANGUAGE_PREFIX "layers\\.)" : "re:(?!.*\\.\\d+\\.)", error);
    /* transformers gives the experts the first group that has that word among its patterns. */
    for (size_t i = 0; i < source->tensor_count; i++)
        if (rq_role_of(&source->tensors[i]) == RQ_EXPERT)
            list_for(groups, schemes[i]);
    for (size_t i = 0; ok && i < source->tensor_count; i++) {
        const rq_tensor *tensor = &source->tensors[i];
        const bool is_matrix = tensor->shape.rank == 2 && rq_ends_with(tensor->name, ".weight");
        if (!rq_is_in_layer(source, tensor) || !(is_matrix || rq_role_of(tensor) == RQ_EXPERT))
            continue;
        const char *module = module_of(tensor, nested, arena, error);
        ok = module && rq_names_add(list_for(groups, schemes[i]), arena, module, error);
    }
    return ok;
}

static const char *format_of(rq_scheme scheme) {
    static const char *const formats[] = {
        [RQ_SCHEME_INTEGERS] = "pack-quantized",    [RQ_SCHEME_ZERO_POINTS] = "pack-quantized",
        [RQ_SCHEME_FP8_BLOCKS] = "float-quantized", [RQ_SCHEME_FP8_ROWS] = "float-quantized",
        [RQ_SCHEME_NVFP4] = "nvfp4-pack-quantized", [RQ_SCHEME_MXFP4] = "mxfp4-pack-quantized",
    };
    return formats[scheme.kind];
}

static void add_names(rq_json_builder *json, cJSON *parent, const char *key, rq_names *list) {
    cJSON *array = rq_json_add_array(json, parent, key);
    rq_names_sort(list);
    for (size_t i = 0; i < list->count; i++)
        rq_json_add_string(json, array, NULL, list->names[i]);
}

/* Whether scales are found as the model runs. NVFP4's inputs have a stored global scale besides. */
enum timing { STATIC, DYNAMIC, LOCALLY_DYNAMIC };

static cJSON *add_arguments(rq_json_builder *json, cJSON *parent, const char *key, rq_scheme scheme,
                            const char *strategy, enum timing timing) {
    const bool has_zeros = scheme.kind == RQ_SCHEME_ZERO_POINTS;
    cJSON *arguments = rq_json_add_object(json, parent, key);
    rq_json_add_uint(json, arguments, "num_bits", scheme.bits);
    rq_json_add_string(json, arguments, "type",
                       has_zeros || scheme.kind == RQ_SCHEME_INTEGERS ? "int" : "float");
    rq_json_add_bool(json, arguments, "symmetric", !has_zeros);
    if (timing == LOCALLY_DYNAMIC)
        rq_json_add_string(json, arguments, "dynamic", "local");
    else
        rq_json_add_bool(json, arguments, "dynamic", timing == DYNAMIC);
    rq_json_add_string(json, arguments, "strategy", strategy);
    if (scheme.group)
        rq_json_add_uint(json, arguments, "group_size", scheme.group);
    if (scheme.kind == RQ_SCHEME_NVFP4 || scheme.kind == RQ_SCHEME_MXFP4)
        rq_json_add_string(json, arguments, "scale_dtype",
                           scheme.kind == RQ_SCHEME_NVFP4 ? "torch.float8_e4m3fn" : "torch.uint8");
    return arguments;
}

static void add_fp8_blocks(rq_json_builder *json, cJSON *group, rq_scheme scheme) {
    cJSON *weights = add_arguments(json, group, "weights", scheme, "block", STATIC);
    cJSON *block = rq_json_add_array(json, weights, "block_structure");
    for (int side = 0; side < 2; side++)
        rq_json_add_uint(json, block, NULL, RQ_FP8_BLOCK);
    scheme.group = RQ_FP8_BLOCK;
    add_arguments(json, group, "input_activations", scheme, "group", DYNAMIC);
}

/* FP8 is the scheme FP8_BLOCK or FP8_DYNAMIC, since the engines' kernels for it take FP8 inputs. */
static void add_scheme(rq_json_builder *json, cJSON *group, rq_scheme scheme, bool rounds_inputs) {
    rq_json_add_string(json, group, "format", format_of(scheme));
    switch (scheme.kind) {
    case RQ_SCHEME_FP8_BLOCKS:
        add_fp8_blocks(json, group, scheme);
        break;
    case RQ_SCHEME_FP8_ROWS:
        add_arguments(json, group, "weights", scheme, "channel", STATIC);
        add_arguments(json, group, "input_activations", scheme, "token", DYNAMIC);
        break;
    case RQ_SCHEME_NVFP4:
        add_arguments(json, group, "weights", scheme, "tensor_group", STATIC);
        if (rounds_inputs)
            add_arguments(json, group, "input_activations", scheme, "tensor_group",
                          LOCALLY_DYNAMIC);
        break;
    default:
        add_arguments(json, group, "weights", scheme, "group", STATIC);
    }
}

static void describe(rq_json_builder *json, const rq_export_plan *plan, struct groups *groups) {
    const char *every_linear[] = {"Linear"};
    cJSON *settings = rq_json_add_object(json, json->root, "quantization_config");
    cJSON *list = rq_json_add_object(json, settings, "config_groups");
    const char *format = format_of(groups->schemes[0]);
    for (size_t i = 0; i < groups->count; i++) {
        char key[32];
        snprintf(key, sizeof key, "group_%zu", i);
        cJSON *group = rq_json_add_object(json, list, key);
        add_names(json, group, "targets",
                  groups->count == 1 ? &(rq_names){every_linear, 1} : &groups->targets[i]);
        add_scheme(json, group, groups->schemes[i], plan->rounds_inputs);
        if (strcmp(format, format_of(groups->schemes[i])) != 0)
            format = "mixed-precision";
    }
    rq_json_add_string(json, settings, "quant_method", "compressed-tensors");
    rq_json_add_string(json, settings, "format", format);
    rq_json_add_string(json, settings, "quantization_status", "compressed");
    add_names(json, settings, "ignore", &groups->ignored);
    if (plan->rounds_cache)
        add_arguments(json, settings, "kv_cache_scheme", (rq_scheme){RQ_SCHEME_FP8_ROWS, .bits = 8},
                      "tensor", STATIC);
}

bool rq_describe_schemes(rq_config_edit *edit, const rq_export_plan *plan, const rq_scheme *schemes,
                         rq_error *error) {
    struct groups groups = {.count = 0};
    if (!list_modules(&groups, plan, schemes, error))
        return false;
    if (groups.count)
        describe(&edit->json, plan, &groups);
    else if (plan->rounds_cache)
        return rq_fail_usage(error, "--kv-cache needs some linear layer to have codes");
    else
        rq_warn(plan->observer, "no linear layer has codes, so this is a plain float model");
    return true;
}
