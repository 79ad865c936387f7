/* Routed experts become one stack for each projection, however the source stores them. */
#pragma once

#include "formats/checkpoint.h"

/* The checkpoint's tensors are sorted before and after. */
bool rq_stack_experts(rq_checkpoint *checkpoint, rq_error *error);

/* The same for a block_sparse_moe, whose projections are called w1, w3 and w2. */
bool rq_stack_numbered_experts(rq_checkpoint *checkpoint, rq_error *error);
