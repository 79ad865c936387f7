/* A trellis encoded on a device that has kernels for that. */
#pragma once

#include "convert/calibration/hessian.h"
#include "formats/tensor.h"

/* As rq_solve, for a Hessian on the device. */
bool rq_solve_trellis_on_device(const rq_tensor *matrix, rq_hessian *hessian, const rq_band *band,
                                rq_error *error);

/* From the weights alone, with the bytes that rq_encode gives. It releases the algebra's buffers.
 */
bool rq_encode_trellis_on_device(const rq_tensor *matrix, const rq_algebra *algebra,
                                 const rq_band *band, rq_error *error);
