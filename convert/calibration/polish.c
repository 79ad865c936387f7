/* Descent on the full loss, a few columns at a time, once every column has a code. */
#include <string.h>

#include "convert/calibration/solver.h"

enum { CHUNK = 16 }; /* of columns, between which changes go by GEMM */

/* Each column goes to the code nearest to its own best value, and the later ones take note. */
static void round_chunk(const rq_solver *solver, const rq_local_loss *loss, size_t first,
                        size_t count) {
    rq_lanes slopes[CHUNK], changes[CHUNK];
    memcpy(slopes, loss->slopes + first, count * sizeof *slopes);
    for (size_t k = 0; k < count; k++) {
        const size_t col = first + k;
        const float *row = loss->hessian.values + col * loss->hessian.stride + first,
                    gain = 1 / row[k];
        const float *target = solver->target[loss->first + col];
        float *errors = loss->errors[col];
        rq_lanes values;
        for (size_t r = 0; r < RQ_ROW_BLOCK; r++)
            values[r] = target[r] + (errors[r] - slopes[k][r] * gain);
        solver->rounder->round(&solver->block, loss->first + col, &values);
        for (size_t r = 0; r < RQ_ROW_BLOCK; r++) {
            const float error = values[r] - target[r];
            changes[k][r] = error - errors[r];
            errors[r] = error;
        }
        for (size_t j = k + 1; j < count; j++)
            for (size_t r = 0; r < RQ_ROW_BLOCK; r++)
                slopes[j][r] += row[j] * changes[k][r];
    }
    rq_gemm(rq_dense_of_lanes(loss->slopes, loss->count), 1,
            rq_dense_part(loss->hessian, 0, first, loss->count, count),
            rq_dense_of_lanes(changes, count), true);
}

static void take_turn(const rq_solver *solver, const rq_local_loss *loss) {
    if (solver->rounder->refit)
        solver->rounder->refit(&solver->block, loss);
    for (size_t first = 0; solver->rounder->round_cols == 1 && first < loss->count; first += CHUNK)
        round_chunk(solver, loss, first, rq_min(CHUNK, loss->count - first));
}

/* The slopes cost far more than a turn, so scales and codes get two turns with each. */
void rq_polish(const rq_solver *solver) {
    const size_t cols = solver->hessian->size, step = rq_solver_step(solver);
    const rq_dense hessian = rq_dense_of(solver->hessian->values, cols, cols);
    for (size_t first = 0; first < cols; first += step) {
        const size_t count = rq_min(step, cols - first);
        const rq_local_loss loss = {first, count,
                                    rq_dense_part(hessian, first, first, count, count),
                                    solver->errors + first, solver->spare};
        rq_solver_gemm(solver, rq_dense_of_lanes(loss.slopes, count),
                       rq_dense_part(hessian, first, 0, count, cols),
                       rq_dense_of_lanes(solver->errors, cols), false);
        take_turn(solver, &loss);
        take_turn(solver, &loss);
    }
}
