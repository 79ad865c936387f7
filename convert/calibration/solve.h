/* One matrix's calibrated codes. */
#pragma once

#include "convert/calibration/hessian.h"
#include "formats/tensor.h"

bool rq_can_calibrate(rq_encoding encoding);

double rq_solving_work(rq_encoding encoding, size_t rows, size_t cols);

/* Writes `matrix` to `band`, and factors the Hessian if it is not yet in the order for that. */
bool rq_solve(const rq_tensor *matrix, rq_hessian *hessian, const rq_band *band, rq_error *error);
