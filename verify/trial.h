/* What an encoding would lose of a tensor, judged from a few of its rows. */
#pragma once

#include "formats/tensor.h"
#include "quant/stats.h"

typedef struct rq_trial_rows {
    size_t rows, cols;
    float *values;
} rq_trial_rows;

/* Reads up to `rows` rows, evenly spread over a tensor that is not empty. */
bool rq_trial_read(rq_trial_rows *sample, const rq_tensor *tensor, size_t rows, rq_arena *arena,
                   rq_error *error);

/* Encodes them, which needs finite values, and gives their error. */
bool rq_trial_encode(const rq_trial_rows *sample, rq_encoding encoding, rq_method method,
                     rq_stats *stats, rq_error *error);
