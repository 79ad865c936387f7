/* Choosing each tensor's encoding so that a size is spent where it buys most. */
#pragma once

#include "convert/plan.h"
#include "formats/gguf/imatrix.h"
#include "runtime/corpus.h"

/* Adds a rule to the recipe for each matrix that its rules leave open. The size is `bytes`, or else
 * `bits` for each weight, or else that of a preset that stands for one. With none of them, nothing
 * is done. `corpus` and `imatrix` may be NULL. */
bool rq_spend_budget(rq_recipe *recipe, const rq_checkpoint *source, uint64_t bytes, double bits,
                     const rq_corpus *corpus, const rq_imatrix *imatrix,
                     const rq_observer *observer, rq_arena *arena, rq_error *error);
