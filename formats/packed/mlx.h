/* mlx-lm changes some names and values, whether or not it quantizes. */
#pragma once

#include "formats/checkpoint.h"

/* Its name for ".experts.", which it stacks. */
#define RQ_MLX_EXPERTS ".switch_mlp."

/* Leaves the tensors unsorted. */
bool rq_undo_mlx(rq_checkpoint *checkpoint, rq_error *error);
