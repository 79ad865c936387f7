/* Which encoding each tensor gets: a preset by role, then rules by name. */
#pragma once

#include "formats/tensor.h"

typedef struct rq_rule {
    const char *glob;
    bool literal;         /* a whole name, which is quick to match */
    rq_encoding encoding; /* its codec is NULL for `keep` */
} rq_rule;

typedef struct rq_recipe {
    /* As the user spelt them. NULL takes the default. */
    const char *preset, *method_name;
    rq_names rule_texts;
    bool compress;

    rq_method method;
    rq_encoding linear, expert, embedding;
    rq_rule *rules;
    bool bounded; /* by a budget, so no tensor may grow past its plan */
} rq_recipe;

/* Fills in the rest from the user's words. */
bool rq_recipe_parse(rq_recipe *recipe, rq_arena *arena, rq_error *error);

/* Adds the text of a rule for this tensor alone. The recipe must then be parsed again. */
bool rq_recipe_pin(rq_recipe *recipe, const rq_tensor *tensor, const char *encoding,
                   rq_arena *arena, rq_error *error);

bool rq_rule_matches(const rq_rule *rule, const rq_tensor *tensor);
/* Whether it matches, and its encoding can hold such a tensor. */
bool rq_rule_applies(const rq_rule *rule, const rq_tensor *tensor);

/* The codec is NULL where the tensor is kept. */
rq_encoding rq_recipe_choose(const rq_recipe *recipe, const rq_tensor *tensor, bool fp8_source);

/* What `keep` gives: the tensor's own encoding if a directory can hold that. */
rq_encoding rq_kept_encoding(const rq_tensor *tensor);
