/* One matrix's calibrated codes. */
#pragma once

#include "convert/calibration/moments.h"
#include "formats/tensor.h"

/* Whether its values lie on evenly spaced grids. */
bool rq_can_calibrate(rq_encoding encoding);

double rq_solving_work(size_t rows, size_t cols);

/* Replaces the whole of `band`, which holds `matrix` as an uncalibrated method encodes it. */
bool rq_solve(const rq_tensor *matrix, const rq_moments *moments, const rq_band *band,
              rq_error *error);
