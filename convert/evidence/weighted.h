/* What an importance matrix is used for: scales that serve the columns with large inputs best, and
 * a budget's measure of noise. `importance` has a column's summed squared input. */
#pragma once

#include "formats/gguf/imatrix.h"
#include "quant/rounder.h"

bool rq_can_weigh(rq_encoding encoding);
bool rq_tells_columns_apart(const float *importance, size_t cols);

/* Like rq_encode_under, for at most RQ_ROW_BLOCK rows. */
bool rq_encode_weighted(const rq_band *band, const float *values, const float *importance,
                        float peak, rq_scratch *scratch, rq_error *error);

/* What each column's noise counts for, over all of a tensor's experts. */
const float *rq_noise_weights(const rq_imatrix *imatrix, const rq_imatrix_entry *entry,
                              rq_arena *arena, rq_error *error);
