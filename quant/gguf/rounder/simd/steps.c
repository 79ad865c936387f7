#include "quant/gguf/rounder/fit.h"
#include "quant/gguf/rounder/refit.h"

const rq_rounder RQ_SIMD(rq_gguf_steps) = {.fit = fit, .round = round_column, .refit = refit};
