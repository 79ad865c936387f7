/* The YAML that opens a model card, as far as it holds words and lists of words. */
#pragma once

#include "base/name_list.h"

/* Adds the values of a top-level key, if the card has it. Anything nested deeper is passed over. */
bool rq_front_matter_values(const char *card, const char *key, rq_names *values, rq_arena *arena,
                            rq_error *error);
