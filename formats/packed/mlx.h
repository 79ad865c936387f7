/* mlx-lm changes some names and values, whether or not it quantizes. */
#pragma once

#include "formats/checkpoint.h"

/* Leaves the tensors unsorted. */
bool rq_undo_mlx(rq_checkpoint *checkpoint, rq_error *error);
