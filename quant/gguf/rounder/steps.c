/* The reference for the rounder's SIMD kernels: their source, in plain C. */
#define RQ_ONE_LANE
#include "quant/gguf/rounder/fit.h"
#include "quant/gguf/rounder/refit.h"

const rq_rounder rq_gguf_steps = {.fit = fit, .round = round_column, .refit = refit};
