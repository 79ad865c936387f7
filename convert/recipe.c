#include "convert/recipe.h"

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

static bool parse_rule(const char **glob, rq_encoding *encoding, const char *text, rq_arena *arena,
                       rq_error *error) {
    const char *equals = strrchr(text, '=');
    if (!equals || equals == text)
        return rq_fail_usage(error, "a rule is GLOB=ENCODING");
    *glob = rq_arena_printf(arena, error, "%.*s", (int)(equals - text), text);
    return *glob && parse_target(equals + 1, encoding, error);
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
    const char **globs = rq_arena_alloc(arena, texts->count, sizeof *globs, error);
    recipe->encodings = rq_arena_alloc(arena, texts->count, sizeof(rq_encoding), error);
    if (!globs || !recipe->encodings)
        return false;
    for (size_t i = 0; i < texts->count; i++)
        if (!parse_rule(&globs[i], &recipe->encodings[i], texts->names[i], arena, error))
            return rq_fail_in(error, "--rule '%s'", texts->names[i]);
    return rq_globs_index(&recipe->globs, globs, texts->count, arena, error) &&
           parse_preset(recipe, error);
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

static bool can_hold(rq_encoding encoding, const rq_tensor *tensor) {
    if (encoding.codec == &rq_plain)
        return rq_encoding_is_real(tensor->encoding);
    return !encoding.codec || (rq_role_of(tensor) != RQ_OTHER &&
                               rq_encoding_takes_width(encoding, rq_tensor_cols(tensor)));
}

/* The most that a rule does, over all the tensors. */
enum reach { NO_TENSOR, NO_MATRIX, ONLY_THE_REPEAT, APPLIES };

struct search {
    const rq_recipe *recipe;
    const rq_tensor *tensor, *repeat;
    enum reach *reaches;
    const rq_encoding *last;
};

static void note_reach(void *context, size_t rule) {
    const struct search *search = context;
    const enum reach reach = search->tensor == search->repeat ? ONLY_THE_REPEAT
                             : can_hold(search->recipe->encodings[rule], search->tensor)
                                 ? APPLIES
                                 : NO_MATRIX;
    if (reach > search->reaches[rule])
        search->reaches[rule] = reach;
}

static bool report_reach(enum reach reach, const char *text, const rq_observer *observer,
                         rq_error *error) {
    if (reach == NO_TENSOR)
        return rq_fail_usage(error,
                             "--rule '%s' matches no tensor. A glob must match a whole name, "
                             "as in '*.mlp.*'; requant-inspect lists the names",
                             text);
    if (reach == ONLY_THE_REPEAT)
        rq_warn(observer, "--rule '%s' changes nothing: the head is tied, and stored as %s", text,
                RQ_EMBEDDING_NAME);
    if (reach == NO_MATRIX)
        rq_warn(observer, "--rule '%s' changes nothing: it matches no matrix of weights", text);
    return true;
}

bool rq_recipe_check_rules(const rq_recipe *recipe, const rq_checkpoint *source,
                           const rq_tensor *repeat, const rq_observer *observer, rq_error *error) {
    const rq_names *texts = &recipe->rule_texts;
    rq_arena arena = {0};
    struct search search = {recipe, .repeat = repeat,
                            .reaches =
                                rq_arena_alloc(&arena, texts->count, sizeof(enum reach), error)};
    bool ok = search.reaches;
    for (size_t i = 0; ok && i < source->tensor_count; i++) {
        search.tensor = &source->tensors[i];
        rq_globs_match(&recipe->globs, search.tensor->name, note_reach, &search);
    }
    for (size_t i = 0; ok && i < texts->count; i++)
        ok = report_reach(search.reaches[i], texts->names[i], observer, error);
    rq_arena_free(&arena);
    return ok;
}

static void note_last(void *context, size_t rule) {
    struct search *search = context;
    const rq_encoding *encoding = &search->recipe->encodings[rule];
    if ((!search->last || encoding > search->last) && can_hold(*encoding, search->tensor))
        search->last = encoding;
}

const rq_encoding *rq_recipe_rule_for(const rq_recipe *recipe, const rq_tensor *tensor) {
    struct search search = {recipe, .tensor = tensor};
    rq_globs_match(&recipe->globs, tensor->name, note_last, &search);
    return search.last;
}

rq_encoding rq_recipe_choose(const rq_recipe *recipe, const rq_tensor *tensor, bool fp8_source) {
    const rq_encoding *ruled = rq_recipe_rule_for(recipe, tensor);
    if (ruled)
        return *ruled;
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
