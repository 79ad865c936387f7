/* Routed experts become one stack for each projection, however the source stores them. */
#pragma once

#include "formats/checkpoint.h"

/* The checkpoint's tensors are sorted before and after. */
bool rq_stack_experts(rq_checkpoint *checkpoint, rq_error *error);
