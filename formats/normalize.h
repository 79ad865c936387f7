/* The last step of opening any source: what no reader has to do for itself. */
#pragma once

#include "formats/checkpoint.h"

/* Says how each tensor is stored where the reader could not, gives a bare language model its
 * prefix, and turns every matrix to [out, in]. The tensors are sorted before and after. */
bool rq_checkpoint_normalize(rq_checkpoint *checkpoint, rq_error *error);
