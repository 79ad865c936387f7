/* The steps of solve.c, feedback.c and polish.c, for thousands of rows at once. The host reads the
 * weights and packs the codes, a row block to a thread. */
#include "convert/calibration/device_solver.h"

#include "base/parallel.h"
#include "convert/calibration/solve.h"
#include "convert/calibration/solver.h"
#include "quant/codec.h"
#include "quant/grid/rounder.h"

enum {
    CHUNK = 32,             /* of columns in one launch, between which errors go by GEMM */
    SLICE_VALUES = 1 << 26, /* of a matrix on the device at a time, at about 16 bytes each */
};

/* Some rows of the matrix. */
struct slice {
    const rq_tensor *matrix;
    const rq_hessian *hessian;
    const rq_algebra *algebra;
    const rq_rounder *rounder;
    rq_band band;
    size_t step;        /* of columns that are polished at a time */
    size_t scale_lines; /* two for each group */

    /* On the device. */
    rq_grid_rows rows;
    float *terms;           /* by place in the order */
    float *slopes, *pulled; /* `step` lines each */
    float *pivots;          /* by column */

    /* On the host. */
    float *values;    /* [rows, cols] */
    float *weights;   /* by column */
    rq_lanes *blocks; /* each row block's codes, and then its scales */
};

static bool has_offsets(const rq_rounder *rounder) {
    return rounder == &rq_offset_grid_rounder;
}

bool rq_device_can_solve(const rq_hessian *hessian, rq_encoding encoding) {
    const rq_rounder *rounder = encoding.codec->rounder;
    return hessian->algebra.grids && rounder->round == rq_grid_round;
}

/* A line has a value for each row. */
static rq_dense lines(const struct slice *slice, const float *array, size_t first, size_t count) {
    const size_t stride = slice->rows.target.stride;
    return (rq_dense){(float *)array + first * stride, count, slice->band.rows, stride, false};
}

static rq_dense part_of(const struct slice *slice, const float *square, size_t row, size_t col,
                        size_t rows, size_t cols) {
    const size_t size = slice->band.cols;
    return rq_dense_part(rq_dense_of(square, size, size), row, col, rows, cols);
}

static void multiply(const struct slice *slice, rq_dense result, rq_dense left, rq_dense right,
                     bool add) {
    slice->algebra->gemm(slice->algebra->device, result, 1, left, right, add);
}

/* In the order that `rows` lists, or with NULL as they are. */
static void gather(const struct slice *slice, rq_dense result, rq_dense from,
                   const uint32_t *rows) {
    slice->algebra->gather(slice->algebra->device, result, from, rows, NULL);
}

static void copy(const struct slice *slice, void *to, const void *from, size_t count) {
    slice->algebra->copy(slice->algebra->device, to, from, count * sizeof(float));
}

static size_t block_count(const struct slice *slice) {
    return rq_ceil_div(slice->band.rows, RQ_ROW_BLOCK);
}

static size_t block_lines(const struct slice *slice) {
    return slice->band.cols + slice->scale_lines;
}

static rq_row_block block_at(const struct slice *slice, size_t index) {
    const size_t first = index * RQ_ROW_BLOCK, cols = slice->band.cols;
    rq_lanes *codes = slice->blocks + index * block_lines(slice);
    return (rq_row_block){rq_band_slice(&slice->band, first, RQ_ROW_BLOCK),
                          slice->rows.group,
                          &rq_openblas,
                          rq_isa_best(),
                          slice->values + first * cols,
                          codes,
                          .scales = codes + cols};
}

/* One row block's share of some lines. */
static rq_dense share_of(rq_dense all, size_t index) {
    const size_t first = index * RQ_ROW_BLOCK;
    return rq_dense_part(all, 0, first, all.rows, rq_min(RQ_ROW_BLOCK, all.cols - first));
}

/* The same as lanes, which is how the host has it. */
static rq_dense as_lanes(const float *values, rq_dense share) {
    return (rq_dense){(float *)values, share.rows, share.cols, RQ_ROW_BLOCK, false};
}

static bool read_block(void *context, size_t index, rq_error *error) {
    const struct slice *slice = context;
    const rq_row_block block = block_at(slice, index);
    return rq_tensor_read(slice->matrix, block.band.first_row, block.band.rows, block.rows, error);
}

static void send_target(const struct slice *slice) {
    const rq_dense staged = rq_dense_of(slice->terms, slice->band.rows, slice->band.cols);
    copy(slice, staged.values, slice->values, staged.rows * staged.cols);
    gather(slice, slice->rows.target, rq_transposed(staged), NULL);
}

/* Adds RQ_AIM · drift · H⁻¹ to the target. */
static void undo_drift(const struct slice *slice) {
    const rq_algebra *algebra = slice->algebra;
    const rq_device_hessian *hessian = &slice->hessian->on_device;
    const size_t cols = slice->band.cols;
    const rq_dense by_column = lines(slice, slice->rows.errors, 0, cols);
    const rq_dense by_place = lines(slice, slice->terms, 0, cols);
    rq_dense pull = by_column;
    if (slice->hessian->through_weights)
        multiply(slice, pull, rq_transposed(rq_dense_of(hessian->drift, cols, cols)),
                 slice->rows.target, false);
    else
        pull = rq_transposed(
            part_of(slice, hessian->drift, slice->band.first_row, 0, slice->band.rows, cols));

    const rq_dense lower = rq_dense_of(hessian->factor, cols, cols);
    gather(slice, by_place, pull, hessian->order);
    algebra->solve(algebra->device, lower, by_place);
    algebra->solve(algebra->device, rq_transposed(lower), by_place);
    gather(slice, by_column, by_place, hessian->places);
    algebra->grids->move(algebra->device, slice->rows, by_column.values, RQ_AIM,
                         slice->rounder->largest(slice->band.encoding));
}

static void gather_pivots(const struct slice *slice) {
    const rq_device_hessian *hessian = &slice->hessian->on_device;
    const size_t cols = slice->band.cols;
    gather(slice, rq_dense_of(slice->pivots, cols, 1),
           rq_diagonal(rq_dense_of(hessian->factor, cols, cols)), hessian->places);
}

static void fit_block(void *context, size_t index) {
    const struct slice *slice = context;
    const rq_row_block block = block_at(slice, index);
    slice->rounder->fit(&block, 0, block.band.cols, NULL, slice->weights);
}

/* A grid that has zero among its points is fitted on the host, from the rows. */
static bool fit_on_host(struct slice *slice, rq_error *error) {
    if (slice->hessian->drift) {
        const rq_dense staged = rq_dense_of(slice->terms, slice->band.rows, slice->band.cols);
        gather(slice, staged, rq_transposed(slice->rows.target), NULL);
        copy(slice, slice->values, staged.values, staged.rows * staged.cols);
    }
    copy(slice, slice->weights, slice->pivots, slice->band.cols);
    if (!slice->algebra->finish(slice->algebra->device, error))
        return false;
    for (size_t k = 0; k < slice->band.cols; k++)
        slice->weights[k] *= slice->weights[k];
    rq_parallel_each(block_count(slice), fit_block, slice);
    for (size_t i = 0; i < block_count(slice); i++) {
        const rq_dense share = share_of(lines(slice, slice->rows.scales, 0, slice->scale_lines), i);
        copy(slice, slice->rows.errors, block_at(slice, i).scales, share.rows * RQ_ROW_BLOCK);
        gather(slice, share, as_lanes(slice->rows.errors, share), NULL);
    }
    return true;
}

/* Rounds the later half of some places, feeds its errors to the earlier half, and rounds that. The
 * last places of all have had no errors fed to them, so their terms are not yet written. */
static void round_with_feedback(const struct slice *slice, size_t first, size_t count) {
    const rq_device_hessian *hessian = &slice->hessian->on_device;
    const bool has_terms = first + count < slice->band.cols;
    if (count <= CHUNK) {
        slice->algebra->grids->feed(slice->algebra->device, slice->rows, hessian->order + first,
                                    part_of(slice, hessian->factor, first, first, count, count),
                                    lines(slice, slice->terms, first, count).values, has_terms);
        return;
    }
    const size_t half = rq_round_up(count / 2, CHUNK), middle = first + half, rest = count - half;
    round_with_feedback(slice, middle, rest);
    multiply(slice, lines(slice, slice->terms, first, half),
             rq_transposed(part_of(slice, hessian->factor, middle, first, rest, half)),
             lines(slice, slice->terms, middle, rest), has_terms);
    round_with_feedback(slice, first, half);
}

static void take_turn(const struct slice *slice, size_t first, size_t count) {
    const rq_algebra *algebra = slice->algebra;
    const rq_dense corner =
        part_of(slice, slice->hessian->on_device.values, first, first, count, count);
    if (has_offsets(slice->rounder)) {
        multiply(slice, lines(slice, slice->pulled, 0, count), corner,
                 lines(slice, slice->rows.codes, first, count), false);
        algebra->grids->refit(algebra->device, slice->rows, first, corner, slice->pulled,
                              slice->slopes);
    }
    for (size_t k = 0; k < count; k += CHUNK) {
        const size_t size = rq_min(CHUNK, count - k);
        const rq_dense changes = lines(slice, slice->terms, 0, size);
        algebra->grids->descend(algebra->device, slice->rows, first + k,
                                rq_dense_part(corner, k, k, size, size),
                                lines(slice, slice->slopes, k, size).values, changes.values);
        multiply(slice, lines(slice, slice->slopes, 0, count),
                 rq_dense_part(corner, 0, k, count, size), changes, true);
    }
}

static void polish(const struct slice *slice) {
    const size_t cols = slice->band.cols;
    for (size_t first = 0; first < cols; first += slice->step) {
        const size_t count = rq_min(slice->step, cols - first);
        multiply(slice, lines(slice, slice->slopes, 0, count),
                 part_of(slice, slice->hessian->on_device.values, first, 0, count, cols),
                 lines(slice, slice->rows.errors, 0, cols), false);
        take_turn(slice, first, count);
        take_turn(slice, first, count);
    }
}

/* They are staged over the target, the errors and the terms, which are done with. */
static bool fetch_blocks(const struct slice *slice, rq_error *error) {
    float *staged = slice->rows.target.values;
    for (size_t i = 0; i < block_count(slice); i++) {
        const rq_dense share = share_of(lines(slice, slice->rows.codes, 0, block_lines(slice)), i);
        gather(slice, as_lanes(staged, share), share, NULL);
        copy(slice, block_at(slice, i).codes, staged, share.rows * RQ_ROW_BLOCK);
    }
    return slice->algebra->finish(slice->algebra->device, error);
}

static void store_block(void *context, size_t index) {
    const struct slice *slice = context;
    const rq_row_block block = block_at(slice, index);
    slice->rounder->store(&block);
}

static bool solve_slice(struct slice *slice, rq_error *error) {
    if (!rq_parallel_for(block_count(slice), read_block, slice, error))
        return false;
    send_target(slice);
    if (slice->hessian->drift)
        undo_drift(slice);
    gather_pivots(slice);
    if (has_offsets(slice->rounder))
        slice->algebra->grids->fit(slice->algebra->device, slice->rows, slice->pivots);
    else if (!fit_on_host(slice, error))
        return false;
    round_with_feedback(slice, 0, slice->band.cols);
    polish(slice);
    if (!fetch_blocks(slice, error))
        return false;
    rq_parallel_each(block_count(slice), store_block, slice);
    return rq_effort_add(slice->hessian->effort,
                         rq_solving_work(slice->band.encoding, slice->band.rows, slice->band.cols),
                         error);
}

/* With room for `height` rows, which is a whole number of row blocks. */
static bool allocate(struct slice *slice, rq_hessian *hessian, size_t height, rq_arena *arena,
                     rq_error *error) {
    const size_t cols = slice->band.cols, scale_lines = slice->scale_lines;
    const size_t line_count = 4 * cols + scale_lines + 2 * slice->step;
    slice->values = rq_arena_buffer(arena, height, cols * sizeof(float), error);
    slice->blocks = rq_arena_buffer(arena, height, block_lines(slice) * sizeof(float), error);
    slice->weights = rq_arena_buffer(arena, cols, sizeof(float), error);
    if (!slice->values || !slice->blocks || !slice->weights)
        return false;
    float *workspace = rq_hessian_reserve(hessian, line_count * height + cols, error);
    if (!workspace)
        return false;
    slice->rows.target = rq_dense_of(workspace, cols, height);
    slice->rows.errors = workspace + cols * height;
    slice->terms = workspace + 2 * cols * height;
    slice->rows.codes = workspace + 3 * cols * height;
    slice->rows.scales = workspace + 4 * cols * height;
    slice->slopes = slice->rows.scales + scale_lines * height;
    slice->pulled = slice->slopes + slice->step * height;
    slice->pivots = workspace + line_count * height;
    return true;
}

bool rq_solve_on_device(const rq_tensor *matrix, rq_hessian *hessian, const rq_band *band,
                        rq_error *error) {
    const size_t own_group = rq_lattice_of(band->encoding).group;
    const size_t group = own_group ? own_group : band->cols;
    struct slice slice = {
        matrix,
        hessian,
        &hessian->algebra,
        band->encoding.codec->rounder,
        *band,
        .step = rq_min(group, RQ_MAX_GROUP),
        .scale_lines = 2 * rq_ceil_div(band->cols, group),
        .rows = {.group = group,
                 .top = (float)(rq_levels_of(band->encoding) - 1),
                 .spared_digits = rq_spared_digits(band)},
    };
    const size_t height = rq_round_up(rq_min(band->rows, SLICE_VALUES / band->cols), RQ_ROW_BLOCK);
    rq_arena arena = {0};
    bool ok = allocate(&slice, hessian, height, &arena, error);
    for (size_t first = 0; ok && first < band->rows; first += height) {
        slice.band = rq_band_slice(band, first, height);
        slice.rows.target.cols = slice.band.rows;
        ok = solve_slice(&slice, error);
    }
    rq_arena_free(&arena);
    return ok;
}
