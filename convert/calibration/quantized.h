/* A tensor encoded in memory: by the recipe's own method, and then as calibration improves it. */
#pragma once

#include "convert/calibration/hessian.h"
#include "convert/calibration/ranges.h"
#include "formats/tensor.h"

typedef struct rq_quantized {
    const rq_tensor *source;
    const rq_tensor *result; /* the source itself where that is kept, or too large to encode */
    rq_band *bands;          /* of each matrix; NULL where calibration has nothing to improve */
    bool *pending;           /* NULL, or which matrices are still zeros: see rq_quantize */
    bool unsound;            /* it was refused for a value that is not finite */
    rq_ranges ranges;        /* only where the plan needs them */
} rq_quantized;

/* Refuses values that are not finite, as a conversion does. `peak` is the origin's.
 *
 * A trellis takes too long to be encoded twice. Its matrices are zeros until they are calibrated,
 * and rq_finish_quantizing encodes those that have not been. */
bool rq_quantize(rq_quantized *tensor, const rq_tensor *source, rq_encoding encoding, float peak,
                 rq_method method, rq_arena *arena, rq_error *error);

bool rq_finish_quantizing(const rq_quantized *tensor, const rq_algebra *algebra, rq_error *error);

/* Calibrates one matrix of each of the tensors, which all take the Hessian's inputs. */
bool rq_calibrate(const rq_quantized *const *tensors, size_t count, size_t matrix,
                  rq_hessian *hessian, rq_error *error);

bool rq_can_improve(const rq_quantized *const *tensors, size_t count);
