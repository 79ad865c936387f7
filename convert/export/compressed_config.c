/* The quantization_config. It names modules, which each engine has under prefixes of its own. */
#include <stdio.h>
#include <string.h>

#include "convert/export/compressed.h"
#include "formats/names.h"
#include "quant/float/fp8.h"

#define EXPERTS "re:.*\\.experts(\\.|$)"
#define ROUTERS "re:.*\\.(gate|router)$"

/* Two widths in three groups, and FP8. */
enum { MAX_SCHEMES = 7 };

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
    return scheme.kind == RQ_SCHEME_FP8 ? "float-quantized" : "pack-quantized";
}

static void add_names(rq_json_builder *json, cJSON *parent, const char *key, rq_names *list) {
    cJSON *array = rq_json_add_array(json, parent, key);
    rq_names_sort(list);
    for (size_t i = 0; i < list->count; i++)
        rq_json_add_string(json, array, NULL, list->names[i]);
}

static cJSON *add_arguments(rq_json_builder *json, cJSON *group, const char *key, rq_scheme scheme,
                            bool dynamic) {
    const bool fp8 = scheme.kind == RQ_SCHEME_FP8;
    cJSON *arguments = rq_json_add_object(json, group, key);
    rq_json_add_uint(json, arguments, "num_bits", fp8 ? 8 : scheme.bits);
    rq_json_add_string(json, arguments, "type", fp8 ? "float" : "int");
    rq_json_add_bool(json, arguments, "symmetric", true);
    rq_json_add_bool(json, arguments, "dynamic", dynamic);
    rq_json_add_string(json, arguments, "strategy", scheme.group ? "group" : "block");
    if (scheme.group)
        rq_json_add_uint(json, arguments, "group_size", scheme.group);
    return arguments;
}

/* FP8 is the scheme FP8_BLOCK, since the engines' kernels for it take FP8 inputs too. */
static void add_scheme(rq_json_builder *json, cJSON *group, rq_scheme scheme) {
    rq_json_add_string(json, group, "format", format_of(scheme));
    cJSON *weights = add_arguments(json, group, "weights", scheme, false);
    if (scheme.kind != RQ_SCHEME_FP8)
        return;
    cJSON *block = rq_json_add_array(json, weights, "block_structure");
    for (int side = 0; side < 2; side++)
        rq_json_add_uint(json, block, NULL, RQ_FP8_BLOCK);
    scheme.group = RQ_FP8_BLOCK;
    add_arguments(json, group, "input_activations", scheme, true);
}

static void describe(rq_json_builder *json, struct groups *groups) {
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
        add_scheme(json, group, groups->schemes[i]);
        if (strcmp(format, format_of(groups->schemes[i])) != 0)
            format = "mixed-precision";
    }
    rq_json_add_string(json, settings, "quant_method", "compressed-tensors");
    rq_json_add_string(json, settings, "format", format);
    rq_json_add_string(json, settings, "quantization_status", "compressed");
    add_names(json, settings, "ignore", &groups->ignored);
}

bool rq_describe_schemes(rq_config_edit *edit, const rq_export_plan *plan, const rq_scheme *schemes,
                         rq_error *error) {
    struct groups groups = {.count = 0};
    if (!list_modules(&groups, plan, schemes, error))
        return false;
    if (groups.count)
        describe(&edit->json, &groups);
    else
        rq_warn(plan->observer, "no linear layer has codes, so this is a plain float model");
    return true;
}
