/* The work that calibration has before it, so that its progress can tell the time left. The steps
 * count their own by the same measures. */
#pragma once

#include "convert/calibration/state.h"

/* Of the layer with this number, or after the last, of the head. */
double rq_forecast_calibration(const rq_calibrator *self, size_t layer);
double rq_forecast_replay(const rq_calibrator *self, size_t layer);
