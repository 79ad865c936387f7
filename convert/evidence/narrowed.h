/* A checkpoint whose matrices are rounded to int8 as they are read. So loading it makes the one
 * copy that there is. */
#pragma once

#include "formats/checkpoint.h"
#include "runtime/backend.h"

/* A matrix that takes no more room than that on the back end stays as it is. The source must
 * outlive the result, which is not to be closed. */
bool rq_narrow(rq_checkpoint *narrowed, const rq_checkpoint *source, const rq_backend *backend,
               rq_arena *arena, rq_error *error);
