#pragma once

#include "base/simd/vector.h"
#include "runtime/cpu/kernels.h"

extern rq_product *const RQ_SIMD(rq_products)[RQ_PANEL_KINDS];

void RQ_SIMD(rq_round_input)(const rq_inputs *input);
