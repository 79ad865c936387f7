/* Calibration's kernels. rq_algebra, rq_grid_kernels and rq_trellis_kernels say what they do. */
#pragma once

#include "runtime/cuda/gpu.h"

namespace rq {

void gather_dense(gpu &gpu, rq_dense result, rq_dense from, const uint32_t *rows,
                  const uint32_t *cols);
void mirror_dense(gpu &gpu, rq_dense matrix);

/* Cholesky's factor of a matrix up to this size. A pivot that is not positive becomes NaN. */
constexpr size_t cholesky_tile = 32;
void factor_tile(gpu &gpu, rq_dense matrix);

void move_target(gpu &gpu, rq_grid_rows rows, const float *moves, float share, float largest);
void fit_grids(gpu &gpu, rq_grid_rows rows, const float *pivots);
void feed_errors(gpu &gpu, rq_grid_rows rows, const uint32_t *columns, rq_dense corner,
                 float *terms, bool has_terms);
void refit_grids(gpu &gpu, rq_grid_rows rows, size_t first, rq_dense corner, const float *pulled,
                 float *slopes);
void descend_codes(gpu &gpu, rq_grid_rows rows, size_t first, rq_dense corner, const float *slopes,
                   float *changes);

void rotate_rows(gpu &gpu, rq_dense rows, const float *factors);
void fit_streams(gpu &gpu, rq_device_streams streams, const float *moves, float share);
void round_streams(gpu &gpu, rq_device_streams streams, const float *moves, float *errors);

} // namespace rq
