/* A matrix's problem as a trellis sees it: with its columns scaled and rotated, and padded to whole
 * streams. The solver works on that as on any other. */
#pragma once

#include "convert/calibration/hessian.h"
#include "formats/tensor.h"

typedef struct rq_rotated {
    /* It has only a factor, in the columns' own order, and the original's drift. */
    rq_hessian hessian;
    float *for_weights, *for_inputs; /* what each column is multiplied by before the rotation */
} rq_rotated;

/* Sets the band's, and ends the Hessian's sums. */
bool rq_choose_column_scales(const rq_tensor *matrix, rq_hessian *hessian, const rq_band *band,
                             rq_error *error);

/* Does that first. The result borrows the Hessian's memory, so it lasts until that
 * is factored or rotated again. */
bool rq_rotate_problem(rq_rotated *rotated, const rq_tensor *matrix, rq_hessian *hessian,
                       const rq_band *band, rq_arena *arena, rq_error *error);

/* In place. */
void rq_rotate_rows(rq_dense rows, const float *factors);

/* Beyond rq_factoring_work, for each matrix. */
double rq_rotating_work(size_t rows, size_t cols);
