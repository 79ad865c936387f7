/* Streams one planned file: all threads read, encode, measure and write its bands. */
#pragma once

#include "convert/calibration/quantized.h"
#include "convert/plan.h"
#include "convert/transcode.h"

typedef struct rq_pipeline {
    const rq_recipe *recipe;
    rq_progress progress;
    bool unsound; /* it has failed for a value that is not finite */

    /* These start zeroed, and serve all the files. */
    rq_arena arena;
    size_t threads;
    struct rq_band_worker *workers;
    struct rq_band_result *results; /* by place in the backlog */
} rq_pipeline;

/* It can be used again afterwards. */
void rq_pipeline_free(rq_pipeline *pipeline);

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
