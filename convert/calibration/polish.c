/* Descent on the full loss, a few columns at a time, once every column has a code. */
#include "convert/calibration/solver.h"

/* Each column goes to the code nearest to its own best value, and the others take note. After
 * the last turn, only the later ones need to. */
static void round_again(const rq_solver *solver, const rq_local_loss *loss, bool is_last) {
    rq_lanes *slopes = loss->slopes;
    for (size_t k = 0; k < loss->count; k++) {
        const float *row = loss->hessian.values + k * loss->hessian.stride, gain = 1 / row[k];
        const float *target = solver->target[loss->first + k];
        float *errors = loss->errors[k];
        rq_lanes values, changes;
        for (size_t r = 0; r < RQ_ROW_BLOCK; r++)
            values[r] = target[r] + (errors[r] - slopes[k][r] * gain);
        solver->rounder->round(&solver->block, loss->first + k, &values);
        for (size_t r = 0; r < RQ_ROW_BLOCK; r++) {
            const float error = values[r] - target[r];
            changes[r] = error - errors[r];
            errors[r] = error;
        }
        for (size_t j = is_last ? k + 1 : 0; j < loss->count; j++)
            for (size_t r = 0; r < RQ_ROW_BLOCK; r++)
                slopes[j][r] += row[j] * changes[r];
    }
}

/* The slopes cost far more than a turn, so scales and codes get two turns with each. */
void rq_polish(const rq_solver *solver) {
    const int turns = solver->rounder->refit ? 2 : 1;
    const rq_rounder *rounder = solver->rounder;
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
        for (int turn = 1; turn <= turns; turn++) {
            if (rounder->refit)
                rounder->refit(&solver->block, &loss);
            if (rounder->round_cols == 1)
                round_again(solver, &loss, turn == turns);
        }
    }
}
