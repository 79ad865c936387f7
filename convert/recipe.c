#include "convert/recipe.h"

#include <stdio.h>
#include <string.h>
#include <strings.h>

#include "quant/codec.h"

static const struct preset {
    const char *name, *linear, *expert, *embedding;
    const char *for_gguf; /* the nearest that a GGUF holds */
    bool rounds_inputs;
} presets[] = {
    /* clang-format off */
    {"mixed",       "int8",        "int4",        "int8", "Q8_0",   false},
    {"int8",        "int8",        "int8",        "int8", "Q8_0",   false},
    {"int4",        "int4",        "int4",        "int8", "Q4_K_M", false},
    {"fp8",         "fp8",         "fp8",         "keep", "Q8_0",   false},
    {"unary",       "unary",       "unary",       "f16",  "Q4_K_M", false},
    {"w4a16",       "int4:sym",    "int4:sym",    "keep", "Q4_K_M", false},
    {"w4a16-asym",  "int4:asym",   "int4:sym",    "keep", "Q4_K_M", false},
    {"w8a16",       "int8",        "int8",        "keep", "Q8_0",   false},
    {"fp8-dynamic", "fp8:channel", "fp8:channel", "keep", "Q8_0",   false},
    {"nvfp4",       "nvfp4",       "nvfp4",       "keep", "Q4_K_M", true},
    {"nvfp4a16",    "nvfp4",       "nvfp4",       "keep", "Q4_K_M", false},
    {"mxfp4a16",    "mxfp4",       "mxfp4",       "keep", "IQ4_XS", false},
    {"trellis2",    "trellis2",    "trellis2",    "trellis5", "Q2_K",   false},
    {"trellis3",    "trellis3",    "trellis3",    "trellis6", "Q3_K_M", false},
    {"trellis4",    "trellis4",    "trellis4",    "int8",     "Q4_K_M", false},
    {"trellis5",    "trellis5",    "trellis5",    "int8",     "Q5_K_M", false},
    {"trellis6",    "trellis6",    "trellis6",    "int8",     "Q6_K",   false},
    /* clang-format on */
};

static const char *const default_presets[] = {
    [RQ_DIRECTORY_FORMAT] = "mixed",
    [RQ_GGUF_FORMAT] = "Q4_K_M",
    [RQ_COMPRESSED_FORMAT] = "w4a16",
    [RQ_MLX_FORMAT] = "int4",
};

static const char wildcards[] = "*?[\\";

static rq_label gguf_substitute(rq_encoding wanted) {
    return rq_encoding_label(rq_substitute(wanted, RQ_GGUF_FORMAT, RQ_COLUMN_STEP));
}

/* GGUF's types may go without their prefix. */
static bool parse_encoding(const char *name, rq_encoding *encoding, rq_error *error) {
    *encoding = (rq_encoding){0};
    if (strcasecmp(name, "keep") == 0)
        return true;
    rq_label prefixed;
    snprintf(prefixed.text, sizeof prefixed.text, "gguf:%s", name);
    if (!rq_encoding_parse(name, encoding, error) &&
        !rq_encoding_parse(prefixed.text, encoding, &(rq_error){0})) {
        const rq_mix *mix = rq_mix_named(name);
        if (mix)
            return rq_fail_usage(error, "%s is a preset, and a rule takes one type, such as %s",
                                 mix->name, gguf_substitute(mix->base).text);
        error->status = RQ_BAD_USAGE;
        return false;
    }
    return rq_encoding_is_writable(*encoding) ||
           rq_fail_usage(error,
                         "weights cannot be converted to %s; the nearest of GGUF's types is %s",
                         name, gguf_substitute(*encoding).text);
}

/* Gives the encoding the form that it has in the format, and says whether there is one. */
static bool adapt(rq_encoding *encoding, rq_format format) {
    return !encoding->codec ||
           rq_format_holds(format, *encoding = rq_counterpart(format, *encoding));
}

/* An encoding of about the same size that the format does hold. */
static rq_label alternative_to(rq_encoding wanted, rq_format format) {
    if (format == RQ_GGUF_FORMAT)
        return gguf_substitute(wanted);
    const rq_encoding integers = {rq_encoding_bits(wanted) < 6 ? &rq_int4 : &rq_int8, RQ_MAX_GROUP};
    return rq_encoding_label(rq_counterpart(format, integers));
}

static bool refuse_preset(const rq_recipe *recipe, const char *instead, rq_error *error) {
    return rq_fail_usage(error, "%s cannot hold the preset %s; write --preset %s",
                         rq_format_noun(recipe->target.format), recipe->preset, instead);
}

static bool take_preset(rq_recipe *recipe, const struct preset *preset, rq_error *error) {
    const rq_format format = recipe->target.format;
    recipe->preset = preset->name;
    recipe->rounds_inputs = preset->rounds_inputs;
    if (!parse_encoding(preset->linear, &recipe->linear, error) ||
        !parse_encoding(preset->expert, &recipe->expert, error) ||
        !parse_encoding(preset->embedding, &recipe->embedding, error))
        return false;
    if (adapt(&recipe->linear, format) && adapt(&recipe->expert, format) &&
        adapt(&recipe->embedding, format))
        return true;
    const char *integers = rq_encoding_bits(recipe->linear) < 8 ? default_presets[format] : "w8a16";
    return refuse_preset(recipe, format == RQ_GGUF_FORMAT ? preset->for_gguf : integers, error);
}

static bool parse_preset(rq_recipe *recipe, rq_error *error) {
    const rq_format format = recipe->target.format;
    if ((recipe->mix = rq_mix_named(recipe->preset))) {
        recipe->preset = recipe->mix->name;
        return !rq_format_is_folder(format) ||
               refuse_preset(recipe, default_presets[format], error);
    }
    for (const struct preset *preset = presets; preset < presets + RQ_COUNT(presets); preset++)
        if (strcasecmp(preset->name, recipe->preset) == 0)
            return take_preset(recipe, preset, error);
    return rq_fail_usage(error, "unknown preset '%s' (known: %s%s%s)", recipe->preset,
                         format == RQ_GGUF_FORMAT ? "" : RQ_PRESET_NAMES,
                         format == RQ_DIRECTORY_FORMAT ? ", and llama.cpp's " : "",
                         rq_format_is_folder(format) ? "" : RQ_MIX_NAMES);
}

static bool parse_rule(const char **glob, rq_encoding *encoding, const char *text, rq_format format,
                       rq_arena *arena, rq_error *error) {
    const char *equals = strrchr(text, '=');
    if (!equals || equals == text)
        return rq_fail_usage(error, "a rule is GLOB=ENCODING");
    *glob = rq_arena_printf(arena, error, "%.*s", (int)(equals - text), text);
    if (!*glob || !parse_encoding(equals + 1, encoding, error))
        return false;
    return adapt(encoding, format) ||
           rq_fail_usage(error, "%s cannot hold %s; write --rule '%s=%s'", rq_format_noun(format),
                         equals + 1, *glob, alternative_to(*encoding, format).text);
}

static bool join_rules(rq_recipe *recipe, rq_arena *arena, rq_error *error) {
    const rq_names *first = &recipe->chosen, *second = &recipe->rule_texts;
    const size_t count = first->count + second->count;
    const char **texts = rq_arena_alloc(arena, count, sizeof *texts, error);
    for (size_t i = 0; texts && i < count; i++)
        texts[i] = i < first->count ? first->names[i] : second->names[i - first->count];
    recipe->rules = (rq_names){texts, count};
    return texts;
}

bool rq_recipe_parse(rq_recipe *recipe, rq_arena *arena, rq_error *error) {
    const rq_format format = recipe->target.format;
    recipe->has_default_preset |= !recipe->preset;
    recipe->preset = recipe->preset ? recipe->preset : default_presets[format];
    recipe->method_name = recipe->method_name ? recipe->method_name : "search";
    recipe->method = strcasecmp(recipe->method_name, "rtn") == 0 ? RQ_RTN : RQ_SEARCH;
    if (recipe->method == RQ_SEARCH && strcasecmp(recipe->method_name, "search") != 0)
        return rq_fail_usage(error, "unknown method '%s' (known: search, rtn)",
                             recipe->method_name);
    recipe->method_name = recipe->method == RQ_RTN ? "rtn" : "search";
    if (!join_rules(recipe, arena, error))
        return false;
    const rq_names *texts = &recipe->rules;
    const char **globs = rq_arena_alloc(arena, texts->count, sizeof *globs, error);
    recipe->encodings = rq_arena_alloc(arena, texts->count, sizeof(rq_encoding), error);
    if (!globs || !recipe->encodings)
        return false;
    for (size_t i = 0; i < texts->count; i++)
        if (!parse_rule(&globs[i], &recipe->encodings[i], texts->names[i], format, arena, error))
            return rq_fail_in(error, "--rule '%s'", texts->names[i]);
    return rq_globs_index(&recipe->globs, globs, texts->count, arena, error) &&
           parse_preset(recipe, error);
}

bool rq_recipe_pin(rq_names *rules, const char *name, const char *encoding, rq_arena *arena,
                   rq_error *error) {
    char *text = rq_arena_alloc(arena, 2 * strlen(name) + strlen(encoding) + 2, 1, error);
    if (!text)
        return false;
    char *end = text;
    for (const char *letter = name; *letter; *end++ = *letter++)
        if (strchr(wildcards, *letter))
            *end++ = '\\';
    *end = '=';
    memcpy(end + 1, encoding, strlen(encoding) + 1);
    return rq_names_add(rules, arena, text, error);
}
