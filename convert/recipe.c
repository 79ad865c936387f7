#include "convert/recipe.h"

#include <fnmatch.h>
#include <string.h>
#include <strings.h>

#include "formats/names.h"
#include "quant/carry.h"

static const struct preset {
    const char *name, *linear, *expert, *embedding;
} presets[] = {
    /* clang-format off */
    {"mixed", "int8",  "int4",  "int8"},
    {"int8",  "int8",  "int8",  "int8"},
    {"int4",  "int4",  "int4",  "int8"},
    {"fp8",   "fp8",   "fp8",   "keep"},
    {"unary", "unary", "unary", "f16"},
    /* clang-format on */
};

static const char wildcards[] = "*?[\\";

static bool parse_target(const char *name, rq_encoding *encoding, rq_error *error) {
    *encoding = (rq_encoding){0};
    if (strcasecmp(name, "keep") == 0)
        return true;
    if (!rq_encoding_parse(name, encoding, error)) {
        error->status = RQ_BAD_USAGE;
        return false;
    }
    return rq_encoding_is_writable(*encoding) ||
           rq_fail_usage(error, "weights cannot be converted to %s", name);
}

static bool parse_preset(rq_recipe *recipe, rq_error *error) {
    for (const struct preset *preset = presets; preset < presets + RQ_COUNT(presets); preset++)
        if (strcasecmp(preset->name, recipe->preset) == 0) {
            recipe->preset = preset->name;
            return parse_target(preset->linear, &recipe->linear, error) &&
                   parse_target(preset->expert, &recipe->expert, error) &&
                   parse_target(preset->embedding, &recipe->embedding, error);
        }
    return rq_fail_usage(error, "unknown preset '%s' (known: mixed, int8, int4, fp8, unary)",
                         recipe->preset);
}

static bool parse_rule(rq_rule *rule, const char *text, rq_arena *arena, rq_error *error) {
    const char *equals = strrchr(text, '=');
    if (!equals || equals == text)
        return rq_fail_usage(error, "a rule is GLOB=ENCODING");
    rule->glob = rq_arena_printf(arena, error, "%.*s", (int)(equals - text), text);
    rule->literal = !strpbrk(text, wildcards);
    return rule->glob && parse_target(equals + 1, &rule->encoding, error);
}

bool rq_recipe_parse(rq_recipe *recipe, rq_arena *arena, rq_error *error) {
    recipe->preset = recipe->preset ? recipe->preset : "mixed";
    recipe->method_name = recipe->method_name ? recipe->method_name : "search";
    recipe->method = strcasecmp(recipe->method_name, "rtn") == 0 ? RQ_RTN : RQ_SEARCH;
    if (recipe->method == RQ_SEARCH && strcasecmp(recipe->method_name, "search") != 0)
        return rq_fail_usage(error, "unknown method '%s' (known: search, rtn)",
                             recipe->method_name);
    recipe->method_name = recipe->method == RQ_RTN ? "rtn" : "search";
    const rq_names *texts = &recipe->rule_texts;
    if (!(recipe->rules = rq_arena_alloc(arena, texts->count, sizeof(rq_rule), error)))
        return false;
    for (size_t i = 0; i < texts->count; i++)
        if (!parse_rule(&recipe->rules[i], texts->names[i], arena, error))
            return rq_fail_in(error, "--rule '%s'", texts->names[i]);
    return parse_preset(recipe, error);
}

bool rq_recipe_pin(rq_recipe *recipe, const rq_tensor *tensor, const char *encoding,
                   rq_arena *arena, rq_error *error) {
    char *text = rq_arena_alloc(arena, 2 * strlen(tensor->name) + strlen(encoding) + 2, 1, error);
    if (!text)
        return false;
    char *end = text;
    for (const char *letter = tensor->name; *letter; *end++ = *letter++)
        if (strchr(wildcards, *letter))
            *end++ = '\\';
    *end = '=';
    memcpy(end + 1, encoding, strlen(encoding) + 1);
    return rq_names_add(&recipe->rule_texts, arena, text, error);
}

bool rq_rule_matches(const rq_rule *rule, const rq_tensor *tensor) {
    return (rule->literal ? strcmp(rule->glob, tensor->name)
                          : fnmatch(rule->glob, tensor->name, 0)) == 0;
}

bool rq_rule_applies(const rq_rule *rule, const rq_tensor *tensor) {
    if (!rq_rule_matches(rule, tensor))
        return false;
    if (rule->encoding.codec == &rq_plain)
        return rq_encoding_is_real(tensor->encoding);
    return !rule->encoding.codec || rq_role_of(tensor) != RQ_OTHER;
}

rq_encoding rq_recipe_choose(const rq_recipe *recipe, const rq_tensor *tensor, bool fp8_source) {
    for (size_t i = recipe->rule_texts.count; i-- > 0;)
        if (rq_rule_applies(&recipe->rules[i], tensor))
            return recipe->rules[i].encoding;
    /* Whoever made an FP8 checkpoint left some tensors alone for a reason. */
    if (fp8_source && recipe->linear.codec == &rq_fp8 && !rq_tensor_is_quantized(tensor))
        return (rq_encoding){0};
    switch (rq_role_of(tensor)) {
    case RQ_LINEAR:
        return recipe->linear;
    case RQ_EXPERT:
        return recipe->expert;
    case RQ_EMBEDDING:
        return recipe->embedding;
    default:
        return (rq_encoding){0};
    }
}

rq_encoding rq_kept_encoding(const rq_tensor *tensor) {
    return tensor->encoding.codec == &rq_affine ? rq_fitting_encoding(tensor->encoding)
                                                : tensor->encoding;
}
