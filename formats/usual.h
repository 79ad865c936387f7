/* How transformers usually stores a family, for sources that have names and layouts of their own
 * (GGUF, MLX) and for converted directories that have no record. */
#pragma once

#include "formats/checkpoint.h"

bool rq_assume_usual_storage(rq_checkpoint *checkpoint, rq_error *error);

/* The first whose stored name transformers' own checkpoints of the family never have, or NULL. */
const rq_tensor *rq_find_foreign_tensor(const rq_checkpoint *checkpoint);
