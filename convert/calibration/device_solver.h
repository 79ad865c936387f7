/* The solver, where the Hessian lies on a device that can round. */
#pragma once

#include "convert/calibration/hessian.h"
#include "formats/tensor.h"

/* It takes the evenly spaced grids. */
bool rq_device_can_solve(const rq_hessian *hessian, rq_encoding encoding);

/* As rq_solve, with a Hessian that is factored. */
bool rq_solve_on_device(const rq_tensor *matrix, rq_hessian *hessian, const rq_band *band,
                        rq_error *error);
