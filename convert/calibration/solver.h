/* The solver's state for one row block, and its two passes over it. */
#pragma once

#include "convert/calibration/rotated.h"
#include "quant/rounder.h"

/* The share of the built-up error that the weights try to undo. All of it fits the calibration
 * text best, and other text worse. */
#define RQ_AIM 0.5f

typedef struct rq_solver {
    const rq_hessian *hessian;
    const rq_rotated *rotated; /* NULL, or the problem whose Hessian that is */
    const rq_rounder *rounder;
    rq_row_block block;
    rq_lanes *target; /* by column */
    rq_lanes *errors; /* by column: what the codes stand for, less the target */
    rq_lanes *terms;  /* by place in the order: a column's term of the loss, and then its error */
    rq_lanes *spare;  /* twice rq_solver_step of them */
    float *weights;   /* by column: what an error there costs */
} rq_solver;

/* The columns that are polished at a time, which are no fewer than any other step takes. */
static inline size_t rq_solver_step(const rq_solver *solver) {
    enum { WIDEST = 128 };
    const rq_rounder *rounder = solver->rounder;
    return rounder->fit_cols ? rounder->fit_cols
                             : rq_max(rq_min(solver->block.group, WIDEST), rounder->round_cols);
}

static inline void rq_solver_gemm(const rq_solver *solver, rq_dense result, rq_dense left,
                                  rq_dense right, bool add) {
    solver->block.algebra->gemm(solver->block.algebra->device, result, 1, left, right, add);
}

/* Has the columns fitted and rounded from the most energetic down, each making up for the errors
 * before it. */
void rq_round_with_feedback(const rq_solver *solver);
/* One sweep that has each group's scales refitted to its codes, and then its codes to the rest. */
void rq_polish(const rq_solver *solver);
