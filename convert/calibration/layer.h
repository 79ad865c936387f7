/* A calibrator's work on its next layer. calibrator.c takes the layers in order. */
#pragma once

#include "convert/calibration/state.h"

/* Each takes both streams through the layer. The first quantizes it on the way, and the second
 * takes it as an earlier run has `written` it. */
bool rq_calibrate_layer(rq_calibrator *self, rq_error *error);
bool rq_replay_layer(rq_calibrator *self, const rq_checkpoint *written, rq_error *error);

/* After the last layer. */
bool rq_calibrate_head(rq_calibrator *self, rq_error *error);
