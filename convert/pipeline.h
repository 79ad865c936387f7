/* Streams one planned file: all threads read, encode, measure and write its bands. */
#pragma once

#include "convert/calibration/quantized.h"
#include "convert/plan.h"
#include "convert/transcode.h"

typedef struct rq_pipeline {
    const rq_recipe *recipe;
    rq_progress progress;
    bool unsound; /* it has failed for a value that is not finite */
} rq_pipeline;

/* Each band is put on the thread that made it. Unless `in_turn` is NULL, that then gets the bands
 * one at a time, in order. `tensor` counts within the file. */
typedef struct rq_sink {
    bool (*put)(void *context, size_t tensor, const rq_window *window, const rq_band *band,
                rq_error *error);
    bool (*in_turn)(void *context, size_t tensor, const rq_band *band, rq_error *error);
    void *context;
} rq_sink;

/* `feeds` has one for each of the file's tensors. Fills in their statistics and fingerprints. */
bool rq_convert_bands(rq_pipeline *pipeline, const rq_planned_file *file, const rq_feed *feeds,
                      rq_sink sink, rq_error *error);
