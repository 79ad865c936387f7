/* Merges a PEFT adapter into an open checkpoint. The tensors that it changes become views, so
 * nothing is computed until their bands are read. */
#pragma once

#include "formats/checkpoint.h"

/* Every tensor of the adapter is used, or the adapter is refused. After a failure, the checkpoint
 * can only be closed. */
bool rq_merge_adapter(rq_checkpoint *base, const char *path, rq_error *error);
