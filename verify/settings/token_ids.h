/* Whether two tokenizers that we run give the same ids. */
#pragma once

#include "verify/settings/comparison.h"

/* Names the first difference: in the vocabulary, in the merges, or in the ids of a trial text. */
bool rq_compare_token_ids(rq_comparison *comparison, rq_error *error);
