/* int8: a weight is q · s, with a signed byte q and an f16 scale s for each group of a row. */
#pragma once

#include "quant/codec.h"

/* `search` tries giving a group's extreme the code 127, as `rtn` does, then minus each of these.
 * The scales differ little, but each lays the grid on the other values anew. */
static const float rq_int8_trials[] = {128, 126, 125};

static inline int8_t *rq_int8_codes(const rq_band *band, size_t row) {
    return (int8_t *)band->parts[0] + row * band->cols;
}

static inline uint16_t *rq_int8_scales(const rq_band *band, size_t row) {
    return (uint16_t *)band->parts[1] + row * rq_group_count(band);
}

RQ_DECLARE_SIMD(extern const rq_kernels, rq_int8);
