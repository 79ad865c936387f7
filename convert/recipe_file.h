/* A recipe as a JSON file: {"preset": ..., "rules": [...], "method": ...}, and for a GGUF
 * the "chosen" rules of its budget. A GGUF serves as
 * one too: it has a rule for each matrix, which is its type or the nearest that can be written. */
#pragma once

#include "convert/recipe.h"

/* The file's rules go before the recipe's own, and its other settings fill those that are NULL.
 * What a budget chose for a GGUF is dropped if the recipe names another preset. */
bool rq_recipe_load(rq_recipe *recipe, const char *path, rq_arena *arena, rq_error *error);
bool rq_recipe_save(const rq_recipe *recipe, const char *path, rq_error *error);
