#include "convert/calibration/solve.h"

#include <string.h>

#include "base/parallel.h"
#include "convert/calibration/device_solver.h"
#include "convert/calibration/device_trellis.h"
#include "convert/calibration/solver.h"
#include "quant/codec.h"

bool rq_can_calibrate(rq_encoding encoding) {
    return encoding.codec->rounder;
}

/* Both go in squares, since rows and lanes each lie a power of two apart. */
enum { SQUARE = 8 };

static void gather_lanes(rq_lanes *lanes, rq_dense rows) {
    for (size_t left = 0; left < rows.cols; left += SQUARE)
        for (size_t top = 0; top < rows.rows; top += SQUARE)
            for (size_t k = left; k < rq_min(left + SQUARE, rows.cols); k++)
                for (size_t r = top; r < rq_min(top + SQUARE, rows.rows); r++)
                    lanes[k][r] = rows.values[r * rows.stride + k];
}

static void scatter_lanes(rq_dense rows, const rq_lanes *lanes) {
    for (size_t top = 0; top < rows.rows; top += SQUARE)
        for (size_t k = 0; k < rows.cols; k++)
            for (size_t r = top; r < rq_min(top + SQUARE, rows.rows); r++)
                rows.values[r * rows.stride + k] = lanes[k][r];
}

/* The block's share of the drift goes in `errors`. */
static void find_pull(const rq_solver *solver) {
    const rq_hessian *hessian = solver->hessian;
    const rq_band *band = &solver->block.band;
    const size_t rows = band->rows, cols = band->cols;
    rq_lanes *pull = solver->errors;
    if (hessian->through_weights)
        rq_solver_gemm(solver, rq_dense_of_lanes(pull, cols),
                       rq_transposed(rq_dense_of(hessian->drift, cols, cols)),
                       rq_dense_of_lanes(solver->target, cols), false);
    else
        gather_lanes(pull, rq_dense_of(hessian->drift + band->first_row * cols, rows, cols));
}

/* The pull is of the inputs' kind, and the target of the weights'. */
static void rotate_block(const rq_solver *solver) {
    const rq_dense rows =
        rq_dense_of(solver->block.rows, solver->block.band.rows, solver->block.band.cols);
    rq_rotate_rows(rows, solver->rotated->for_weights);
    gather_lanes(solver->target, rows);
    if (!solver->hessian->drift)
        return;
    scatter_lanes(rows, solver->errors);
    rq_rotate_rows(rows, solver->rotated->for_inputs);
    gather_lanes(solver->errors, rows);
}

/* Adds RQ_AIM · pull · H⁻¹ to the target, with the solver's other arrays as scratch. */
static void undo_drift(const rq_solver *solver) {
    const rq_hessian *hessian = solver->hessian;
    const rq_band *band = &solver->block.band;
    const size_t rows = band->rows, cols = hessian->size;
    rq_lanes *pull = solver->errors, *moves = solver->terms;
    for (size_t i = 0; i < cols; i++)
        memcpy(moves[i], pull[hessian->order[i]], sizeof *moves);

    const rq_algebra *algebra = solver->rotated ? &rq_openblas : solver->block.algebra;
    const rq_dense lower = rq_dense_of(hessian->factor, cols, cols);
    const rq_dense columns = rq_dense_part(rq_dense_of_lanes(moves, cols), 0, 0, cols, rows);
    algebra->solve(algebra->device, lower, columns);
    algebra->solve(algebra->device, rq_transposed(lower), columns);

    const float largest = solver->rounder->largest(band->encoding);
    for (size_t i = 0; i < cols; i++) {
        float *restrict weights = solver->target[hessian->order[i]];
        for (size_t r = 0; r < RQ_ROW_BLOCK; r++) {
            const float moved = weights[r] + RQ_AIM * moves[i][r];
            weights[r] = fabsf(moved) <= largest ? moved : weights[r];
        }
    }
    scatter_lanes(rq_dense_of(solver->block.rows, rows, band->cols), solver->target);
}

static void solve_block(const rq_solver *solver) {
    const rq_band *band = &solver->block.band;
    gather_lanes(solver->target, rq_dense_of(solver->block.rows, band->rows, band->cols));
    if (solver->hessian->drift)
        find_pull(solver);
    if (solver->rotated)
        rotate_block(solver);
    if (solver->hessian->drift)
        undo_drift(solver);
    rq_round_with_feedback(solver);
    if (!solver->rotated) /* a trellis rounded again has errors as large, and all new */
        rq_polish(solver);
    solver->rounder->store(&solver->block);
}

struct problem {
    const rq_tensor *matrix;
    const rq_hessian *hessian;
    const rq_rotated *rotated;
    const rq_band *band;
};

static bool begin_solver(rq_solver *solver, const struct problem *problem, rq_band band,
                         rq_arena *arena, rq_error *error) {
    const rq_hessian *hessian = problem->hessian;
    const size_t cols = hessian->size, group = rq_lattice_of(band.encoding).group;
    *solver =
        (rq_solver){hessian, problem->rotated, band.encoding.codec->rounder,
                    .block = {band, group ? group : cols,
                              .algebra = rq_host_algebra(&hessian->algebra), .isa = rq_isa_best()}};
    const size_t spare = 2 * rq_solver_step(solver);
    const size_t scales =
        rq_ceil_div(cols, solver->block.group) * solver->rounder->scales_per_group;
    rq_lanes *lanes = rq_arena_buffer(arena, 4 * cols + spare + scales, sizeof *lanes, error);
    float *rows = rq_arena_buffer(arena, band.rows + 1, cols * sizeof *rows, error);
    if (!lanes || !rows)
        return false;
    if (solver->rounder->workspace_bytes &&
        !(solver->block.workspace =
              rq_arena_buffer(arena, 1, solver->rounder->workspace_bytes(band.encoding), error)))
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
double rq_solving_work(rq_encoding encoding, size_t rows, size_t cols) {
    enum { PRODUCTS = 3, ROUNDING = 700 };
    return (double)rows * (double)cols *
           ((double)(PRODUCTS * cols + ROUNDING) + rq_searching_work(encoding));
}

static bool solve_rows(void *context, size_t index, rq_error *error) {
    const struct problem *problem = context;
    const rq_band band = rq_band_slice(problem->band, index * RQ_ROW_BLOCK, RQ_ROW_BLOCK);
    rq_arena arena = {0};
    rq_solver solver;
    const bool ok =
        begin_solver(&solver, problem, band, &arena, error) &&
        rq_tensor_read(problem->matrix, band.first_row, band.rows, solver.block.rows, error);
    if (ok)
        solve_block(&solver);
    rq_arena_free(&arena);
    return ok && rq_effort_add(problem->hessian->effort,
                               rq_solving_work(band.encoding, band.rows, band.cols), error);
}

static bool solve_on_host(struct problem problem, rq_error *error) {
    return rq_parallel_for(rq_ceil_div(problem.band->rows, RQ_ROW_BLOCK), solve_rows, &problem,
                           error);
}

static bool solve_rotated(const rq_tensor *matrix, rq_hessian *hessian, const rq_band *band,
                          rq_error *error) {
    rq_arena arena = {0};
    rq_rotated rotated;
    const bool ok =
        rq_rotate_problem(&rotated, matrix, hessian, band, &arena, error) &&
        solve_on_host((struct problem){matrix, &rotated.hessian, &rotated, band}, error);
    rq_arena_free(&arena);
    return ok;
}

bool rq_solve(const rq_tensor *matrix, rq_hessian *hessian, const rq_band *band, rq_error *error) {
    const rq_rounder *rounder = band->encoding.codec->rounder;
    if (rq_encoding_is_rotated(band->encoding))
        return (hessian->algebra.trellises ? rq_solve_trellis_on_device
                                           : solve_rotated)(matrix, hessian, band, error);
    if (!rq_hessian_factor(hessian, (rq_ordering){rounder->fit_cols, rounder->round_cols}, error))
        return rq_fail_in(error, "%s: %s", rq_tensor_path(matrix), matrix->name);
    if (rq_device_can_solve(hessian, band->encoding))
        return rq_solve_on_device(matrix, hessian, band, error);
    return rq_hessian_fetch(hessian, error) &&
           solve_on_host((struct problem){matrix, hessian, NULL, band}, error);
}
