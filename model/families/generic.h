/* Roles by the look of a name, for a tensor that no family claims. */
#pragma once

#include "model/modules.h"

/* Of a tensor of real numbers, whose rank is 2 or 3. */
rq_role rq_generic_role(const char *name, int rank);

/* A mask or a clamp, which is state and not a weight. */
bool rq_is_buffer(const char *name);
