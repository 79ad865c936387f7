/* Which encoding each tensor gets: a preset by role, then rules by name. */
#pragma once

#include "base/globs.h"
#include "base/observer.h"
#include "convert/mix.h"

#define RQ_PRESET_NAMES                                                                     \
    "mixed int8 int4 fp8 unary w4a16 w4a16-asym w8a16 fp8-dynamic nvfp4 nvfp4a16 mxfp4a16 " \
    "trellis2 trellis3 trellis4 trellis5 trellis6"

typedef struct rq_recipe {
    /* As the user spelt them. NULL takes the default. */
    const char *preset, *method_name;
    rq_names rule_texts;
    /* A budget's rules for another engine, which go before the others. They are apart because the
     * file's record leaves them out, where a directory's manifest lists them. */
    rq_names chosen;
    const char *path;    /* NULL, or the file that `chosen` and the first rules came from */
    size_t loaded_rules; /* of `rule_texts` */
    bool is_fitted;      /* they filled a size, so the preset only names the nearest to them */
    bool compress, rounds_cache;
    rq_target target; /* its format is set before parsing, and the rest before planning */

    rq_method method;
    bool has_default_preset;
    const rq_mix *mix; /* NULL unless the preset is llama.cpp's, as a GGUF's always is */
    rq_encoding linear, expert, embedding; /* of any other */
    bool rounds_inputs;                    /* the engine is to, by scales from calibration */
    rq_names rules;                        /* all of them */
    rq_globs globs;                        /* of the rules */
    rq_encoding *encodings;                /* of the rules; the codec is NULL for `keep` */
    bool bounded;                          /* by a budget, so no tensor may grow past its plan */
} rq_recipe;

/* Fills in the rest from the user's words. */
bool rq_recipe_parse(rq_recipe *recipe, rq_arena *arena, rq_error *error);

/* Adds the text of a rule for the tensor of this name alone. The recipe must then be parsed again.
 */
bool rq_recipe_pin(rq_names *rules, const char *name, const char *encoding, rq_arena *arena,
                   rq_error *error);

/* Whether the preset stands for a size, which rq_spend_budget then spends. */
static inline bool rq_recipe_has_budget(const rq_recipe *recipe) {
    return recipe->mix && !recipe->mix->is_plain;
}

/* A GGUF's general.file_type. */
static inline unsigned rq_recipe_file_type(const rq_recipe *recipe) {
    return recipe->mix->file_type;
}
