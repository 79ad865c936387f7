/* A calibrator's state, and its work on one layer. calibrator.c takes the layers in order. */
#pragma once

#include "convert/calibration/calibrator.h"
#include "convert/calibration/draft.h"

/* The teacher is the source. The student has the layer's weights as quantized so far, and shows
 * what its last projection is given. The runner, which only moves the stream on, can be quick. */
enum { TEACHER, STUDENT, RUNNER, MODELS };

struct rq_calibrator {
    rq_arena arena, drafted;
    const rq_plan *plan;
    const rq_corpus *corpus;
    rq_effort effort;
    rq_model *models[MODELS];
    rq_gpu_sums gpu;
    size_t *planned;        /* by the source's tensor: its place in the plan */
    rq_draft *drafts;       /* by slot */
    float *exact, *rounded; /* the source's residual stream, and the quantized model's */
    size_t layers_done;     /* one more than the model has, once the head is done too */
};

/* The plan's for a tensor of the model, or its own where it is kept. */
rq_encoding rq_draft_encoding(const rq_calibrator *self, const rq_tensor *tensor);

/* Each takes both streams through the layer after those that are done. The first quantizes it on
 * the way, and the second takes it as an earlier run has `written` it. */
bool rq_calibrate_layer(rq_calibrator *self, rq_error *error);
bool rq_replay_layer(rq_calibrator *self, const rq_checkpoint *written, rq_error *error);

/* After the last layer. */
bool rq_calibrate_head(rq_calibrator *self, rq_error *error);
