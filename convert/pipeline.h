/* Streams one planned file: all threads read, encode, measure and write its bands. */
#pragma once

#include "convert/calibration/quantized.h"
#include "convert/plan.h"
#include "formats/directory/writer.h"

typedef struct rq_pipeline {
    const rq_recipe *recipe;
    const struct rq_imatrix *imatrix; /* or NULL */
    rq_progress progress;
    bool unsound; /* it has failed for a value that is not finite */
} rq_pipeline;

/* `encoded` is NULL, or has an entry for each tensor: those with a result are only measured.
 * Fills in the tensors' hashes and statistics. A tensor whose values its encoding cannot hold is
 * kept instead, with a warning, unless there is a budget. Returns the writer of the complete file,
 * not yet synced. */
rq_writer *rq_convert_file(rq_pipeline *pipeline, const rq_planned_file *file,
                           const rq_quantized *encoded, const char *path, rq_error *error);
