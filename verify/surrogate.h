/* A stand-in for a matrix as calibration would leave it, at a small part of the cost.
 *
 * Error feedback moves a row's error out of the directions in which its inputs are large. Those
 * show in a few hundred inputs, so the stand-in has plain rounding's errors less their part along
 * them. Without that, a window's first token, whose inputs can be a thousand times the rest, would
 * decide what a tensor seems to be worth. */
#pragma once

#include "base/dense.h"
#include "formats/tensor.h"

typedef struct rq_surrogate {
    rq_tensor tensor; /* the stand-in, whose rows are made as they are read */
    const rq_tensor *source;
    rq_encoding encoding;
    float gain; /* of its errors */

    /* The caller adds `count` inputs here, as [count, cols]. They then become the directions. */
    float *inputs;
    size_t count;
} rq_surrogate;

/* With room for `capacity` inputs. The source must outlive it. */
rq_surrogate *rq_surrogate_begin(const rq_tensor *source, rq_encoding encoding, float gain,
                                 size_t capacity, rq_arena *arena, rq_error *error);

/* Comes between the last input and the first read. */
bool rq_surrogate_end_inputs(rq_surrogate *surrogate, rq_error *error);

/* Takes the directions out of each row. `scratch` holds `count` floats for each. */
void rq_surrogate_project(const rq_surrogate *surrogate, rq_dense rows, float *scratch);
