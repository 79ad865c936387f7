/* Calibrating a mixture one expert at a time, so that only that expert's Hessian is held. */
#pragma once

#include "convert/calibration/state.h"

/* Of the next layer, whose mixture the quantized model has loaded. Experts that no token reaches
 * stay as they are, and are listed in a warning. */
bool rq_calibrate_experts(rq_calibrator *self, rq_error *error);
