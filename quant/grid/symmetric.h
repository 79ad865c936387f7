/* int4:sym: int4 whose offset is always −8 · s, so that a weight is (q − 8) · s. It is stored and
 * decoded as int4 is, and is exact in formats that have no offset. */
#pragma once

#include "quant/grid/offset.h"

enum { RQ_SYMMETRIC_ZERO = 8 };

/* `search` starts from grids that put a group's extreme this many steps from zero. */
static const float rq_symmetric_trials[] = {7, 7.6f, 8.2f, 8.8f, 9.6f};

RQ_DECLARE_SIMD(extern const rq_kernels, rq_symmetric);
