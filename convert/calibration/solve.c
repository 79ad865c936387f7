#include "convert/calibration/solve.h"

#include "base/parallel.h"
#include "convert/calibration/solver.h"
#include "quant/codec.h"

enum { SWEEPS = 2 };

/* The share of the built-up error that the weights try to undo. All of it fits the calibration
 * text best, and other text worse. */
static const float AIM = 0.5f;

bool rq_can_calibrate(rq_encoding encoding) {
    return encoding.codec->rounder;
}

/* Adds AIM · drift · H⁻¹ to the block's rows, with the solver's other arrays as scratch. */
static void undo_drift(const rq_solver *solver) {
    const rq_hessian *hessian = solver->hessian;
    const rq_band *band = &solver->block.band;
    const size_t rows = band->rows, cols = band->cols;
    float *weights = solver->block.rows;
    const float *pull = hessian->drift + (hessian->through_weights ? 0 : band->first_row * cols);
    if (hessian->through_weights) {
        rq_solver_gemm(solver, rq_dense_of(solver->errors[0], rows, cols),
                       rq_dense_of(weights, rows, cols), rq_dense_of(pull, cols, cols), false);
        pull = solver->errors[0];
    }
    rq_lanes *moves = solver->terms;
    for (size_t i = 0; i < cols; i++)
        for (size_t r = 0; r < rows; r++)
            moves[i][r] = pull[r * cols + hessian->order[i]];
    const rq_algebra *algebra = solver->block.algebra;
    const rq_dense lower = rq_dense_of(hessian->factor, cols, cols);
    const rq_dense columns = rq_dense_part(rq_dense_of_lanes(moves, cols), 0, 0, cols, rows);
    algebra->solve(algebra->device, lower, columns);
    algebra->solve(algebra->device, rq_transposed(lower), columns);

    const float largest = solver->rounder->largest(band->encoding);
    for (size_t i = 0; i < cols; i++)
        for (size_t r = 0; r < rows; r++) {
            float *weight = &weights[r * cols + hessian->order[i]];
            const float moved = *weight + AIM * moves[i][r];
            *weight = fabsf(moved) <= largest ? moved : *weight;
        }
}

static void take_target(const rq_solver *solver) {
    const size_t rows = solver->block.band.rows, cols = solver->block.band.cols;
    for (size_t k = 0; k < cols; k++)
        for (size_t r = 0; r < rows; r++)
            solver->target[k][r] = solver->block.rows[r * cols + k];
}

static void solve_block(const rq_solver *solver) {
    if (solver->hessian->drift)
        undo_drift(solver);
    take_target(solver);
    rq_round_with_feedback(solver);
    for (int sweep = 0; sweep < SWEEPS; sweep++)
        rq_polish(solver);
    solver->rounder->store(&solver->block);
}

static bool begin_solver(rq_solver *solver, const rq_hessian *hessian, rq_band band,
                         rq_arena *arena, rq_error *error) {
    const size_t cols = band.cols, group = rq_lattice_of(band.encoding).group;
    *solver = (rq_solver){
        hessian, band.encoding.codec->rounder,
        .block = {band, group ? group : cols, .algebra = rq_host_algebra(&hessian->algebra)}};
    const size_t spare = 2 * rq_solver_step(solver);
    const size_t scales =
        rq_ceil_div(cols, solver->block.group) * solver->rounder->scales_per_group;
    rq_lanes *lanes = rq_arena_buffer(arena, 4 * cols + spare + scales, sizeof *lanes, error);
    float *rows = rq_arena_buffer(arena, band.rows + 1, cols * sizeof *rows, error);
    if (!lanes || !rows)
        return false;
    solver->target = lanes;
    solver->errors = lanes + cols;
    solver->terms = lanes + 2 * cols;
    solver->block.codes = lanes + 3 * cols;
    solver->spare = lanes + 4 * cols;
    solver->block.scales = solver->spare + spare;
    solver->block.rows = rows;
    solver->weights = rows + band.rows * cols;
    return true;
}

/* Each value meets H or its factor about three times. Fitting and rounding it is the rest. */
double rq_solving_work(size_t rows, size_t cols) {
    enum { PRODUCTS = 3, ROUNDING = 700 };
    return (double)rows * (double)cols * (double)(PRODUCTS * cols + ROUNDING);
}

struct problem {
    const rq_tensor *matrix;
    const rq_hessian *hessian;
    const rq_band *band;
};

static bool solve_rows(void *context, size_t index, rq_error *error) {
    const struct problem *problem = context;
    const rq_band band = rq_band_slice(problem->band, index * RQ_ROW_BLOCK, RQ_ROW_BLOCK);
    rq_arena arena = {0};
    rq_solver solver;
    const bool ok =
        begin_solver(&solver, problem->hessian, band, &arena, error) &&
        rq_tensor_read(problem->matrix, band.first_row, band.rows, solver.block.rows, error);
    if (ok)
        solve_block(&solver);
    rq_arena_free(&arena);
    return ok &&
           rq_effort_add(problem->hessian->effort, rq_solving_work(band.rows, band.cols), error);
}

bool rq_solve(const rq_tensor *matrix, rq_hessian *hessian, const rq_band *band, rq_error *error) {
    const rq_rounder *rounder = band->encoding.codec->rounder;
    if (!rq_hessian_factor(hessian, (rq_ordering){rounder->fit_cols, rounder->round_cols}, error))
        return rq_fail_in(error, "%s: %s", rq_tensor_path(matrix), matrix->name);
    return rq_parallel_for(rq_ceil_div(band->rows, RQ_ROW_BLOCK), solve_rows,
                           &(struct problem){matrix, hessian, band}, error);
}
