/* Rounding with error feedback (GPTQ, or block LDLQ where a code stands for several columns).
 *
 * The loss is |Lᵀ·e|², and its i-th term holds only the errors from place i of the order on. So
 * going down, each column is rounded to cancel its own term. */
#include <string.h>

#include "convert/calibration/solver.h"

enum { CHUNK = 32 }; /* of places, between which errors go by GEMM */

/* Places [first, end) of the order. */
struct places {
    size_t first, end;
};

static size_t size_of(struct places places) {
    return places.end - places.first;
}

static rq_dense factor_part(const rq_solver *solver, struct places rows, struct places cols) {
    const size_t size = solver->hessian->size;
    return rq_dense_part(rq_dense_of(solver->hessian->factor, size, size), rows.first, cols.first,
                         size_of(rows), size_of(cols));
}

static rq_dense terms_at(const rq_solver *solver, struct places places) {
    return rq_dense_of_lanes(solver->terms + places.first, size_of(places));
}

/* For places that hold consecutive columns. */
static size_t first_column(const rq_solver *solver, struct places places) {
    return solver->hessian->order[places.first] / size_of(places) * size_of(places);
}

/* Adds the errors from the end of `to` up to `end` to its terms. */
static void feed(const rq_solver *solver, struct places to, size_t end) {
    const struct places from = {to.end, end};
    if (size_of(from))
        rq_solver_gemm(solver, terms_at(solver, to), rq_transposed(factor_part(solver, from, to)),
                       terms_at(solver, from), true);
}

/* The same for a few places, to each from `first` up to them. */
static void feed_nearby(const rq_solver *solver, size_t first, struct places from) {
    for (size_t i = from.first; i < from.end; i++) {
        const float *row = solver->hessian->factor + i * solver->hessian->size;
        rq_lanes errors, *terms = solver->terms;
        memcpy(errors, solver->terms[i], sizeof errors);
        for (size_t j = first; j < from.first; j++)
            for (size_t r = 0; r < RQ_ROW_BLOCK; r++)
                terms[j][r] += row[j] * errors[r];
    }
}

/* The values that would cancel the terms of some consecutive columns, by column. */
static rq_lanes *aim(const rq_solver *solver, struct places places) {
    const size_t count = size_of(places), first = first_column(solver, places);
    const rq_dense corner = factor_part(solver, places, places);
    rq_lanes *values = solver->spare, *moves = values + count;
    if (count == 1) {
        const float gain = 1 / *corner.values;
        for (size_t r = 0; r < RQ_ROW_BLOCK; r++)
            values[0][r] = solver->target[first][r] - solver->terms[places.first][r] * gain;
        return values;
    }
    const rq_algebra *algebra = solver->block.algebra;
    memcpy(moves, solver->terms + places.first, count * sizeof *moves);
    algebra->solve(algebra->device, rq_transposed(corner), rq_dense_of_lanes(moves, count));
    for (size_t i = 0; i < count; i++) {
        const size_t col = solver->hessian->order[places.first + i];
        for (size_t r = 0; r < RQ_ROW_BLOCK; r++)
            values[col - first][r] = solver->target[col][r] - moves[i][r];
    }
    return values;
}

static void round_chunk(const rq_solver *solver, struct places chunk) {
    const size_t count = solver->rounder->round_cols;
    for (size_t end = chunk.end; end > chunk.first; end -= count) {
        const struct places run = {end - count, end};
        const size_t first = first_column(solver, run);
        rq_lanes *values = aim(solver, run);
        solver->rounder->round(&solver->block, first, values);
        for (size_t k = 0; k < count; k++)
            for (size_t r = 0; r < RQ_ROW_BLOCK; r++)
                solver->terms[run.first + k][r] = values[k][r] - solver->target[first + k][r];
        memcpy(solver->errors + first, solver->terms + run.first, count * sizeof *values);
        feed_nearby(solver, chunk.first, run);
    }
}

/* The columns whose scales are fitted together. */
static void round_block(const rq_solver *solver, struct places block) {
    const size_t cols = solver->hessian->size, first = first_column(solver, block);
    feed(solver, block, cols);
    const rq_lanes *values = block.end == cols ? solver->target + first : aim(solver, block);
    solver->rounder->fit(&solver->block, first, size_of(block), values, solver->weights + first);

    const size_t step = rq_round_up(CHUNK, solver->rounder->round_cols);
    for (size_t end = block.end; end > block.first;) {
        const struct places chunk = {end - rq_min(step, end - block.first), end};
        feed(solver, chunk, block.end);
        round_chunk(solver, chunk);
        end = chunk.first;
    }
}

void rq_round_with_feedback(const rq_solver *solver) {
    const rq_hessian *hessian = solver->hessian;
    const size_t cols = hessian->size;
    /* What is left of a column's energy once later columns have made up for its error. */
    for (size_t i = 0; i < cols; i++) {
        const float pivot = hessian->factor[i * (cols + 1)];
        solver->weights[hessian->order[i]] = pivot * pivot;
    }
    memset(solver->terms, 0, cols * sizeof *solver->terms);
    const size_t step = solver->rounder->fit_cols ? solver->rounder->fit_cols : cols;
    for (size_t end = cols; end; end -= step)
        round_block(solver, (struct places){end - step, end});
}
