/* Which projections a part of the model has, and what they are given, as its back end shows them.
 * The part is a loaded block of the calibrator's next layer or, after the last, the prediction. */
#pragma once

#include "convert/calibration/state.h"

/* Projections that take the same inputs, and so share a Hessian. */
typedef struct rq_readers {
    const rq_quantized *tensors[RQ_MAX_READERS]; /* a fused one is here once */
    size_t count;
    size_t slot, width; /* the first's, and of an input */
    bool adds_to_stream, in_expert;
    bool is_normed; /* its result, before that is added to the stream */
} rq_readers;

enum { RQ_MAX_INPUTS = 8 };

/* A part's inputs in the order of the pass. All of a mixture's routed experts count as one. */
typedef struct rq_survey {
    rq_readers readers[RQ_MAX_INPUTS];
    size_t count;
} rq_survey;

/* Finds them by running one token. */
bool rq_survey_part(const rq_calibrator *self, rq_streamer *streamer, rq_blocks block,
                    rq_survey *survey, rq_error *error);

typedef struct rq_capture {
    const rq_readers *readers;
    float *inputs;  /* receives [count, width], each times its share in an expert */
    bool ends_pass; /* there, which leaves the stream as it was */
} rq_capture;

/* Takes at most a window of a stream through the part. */
bool rq_capture_inputs(const rq_calibrator *self, rq_streamer *streamer, rq_blocks block,
                       float *stream, size_t count, rq_capture capture, rq_error *error);

/* A watcher of the quantized model, whose context is the calibrator. */
bool rq_note_input_ranges(void *calibrator, const rq_projection *shown);

/* For the next layer's keys and values, once its first block is calibrated. */
bool rq_find_cache_ranges(const rq_calibrator *self, rq_error *error);
