/* Whether a checkpoint is the model that its config describes, before any work is spent on it. */
#pragma once

#include "formats/checkpoint.h"

/* Any model's tokenizer files must be whole. In a family that runs, each tensor must be there in
 * its shape, and each token must have a row. No matrix is read. */
bool rq_check_model(const rq_checkpoint *checkpoint, rq_error *error);
