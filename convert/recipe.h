/* Which encoding each tensor gets: a preset by role, then rules by name. */
#pragma once

#include "base/globs.h"
#include "base/observer.h"
#include "formats/checkpoint.h"

typedef struct rq_recipe {
    /* As the user spelt them. NULL takes the default. */
    const char *preset, *method_name;
    rq_names rule_texts;
    bool compress;

    rq_method method;
    rq_encoding linear, expert, embedding;
    rq_globs globs;         /* of the rules */
    rq_encoding *encodings; /* of the rules; the codec is NULL for `keep` */
    bool bounded;           /* by a budget, so no tensor may grow past its plan */
} rq_recipe;

/* Fills in the rest from the user's words. */
bool rq_recipe_parse(rq_recipe *recipe, rq_arena *arena, rq_error *error);

/* Adds the text of a rule for this tensor alone. The recipe must then be parsed again. */
bool rq_recipe_pin(rq_recipe *recipe, const rq_tensor *tensor, const char *encoding,
                   rq_arena *arena, rq_error *error);

/* Refuses a rule that matches no tensor, and warns of one that changes none. `repeat` is NULL, or a
 * head that is not stored because it repeats the embedding. */
bool rq_recipe_check_rules(const rq_recipe *recipe, const rq_checkpoint *source,
                           const rq_tensor *repeat, const rq_observer *observer, rq_error *error);

/* The encoding of the last rule that matches the tensor and can hold it, or NULL. */
const rq_encoding *rq_recipe_rule_for(const rq_recipe *recipe, const rq_tensor *tensor);

/* The codec is NULL where the tensor is kept. */
rq_encoding rq_recipe_choose(const rq_recipe *recipe, const rq_tensor *tensor, bool fp8_source);

/* What `keep` gives: the tensor's own encoding if a directory can hold that. */
rq_encoding rq_kept_encoding(const rq_tensor *tensor);
