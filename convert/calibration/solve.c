#include "convert/calibration/solve.h"

#include "base/half.h"
#include "base/parallel.h"
#include "convert/calibration/sheet.h"
#include "quant/unary.h"

enum { SWEEPS = 2 };

/* The share of the built-up error that the weights try to undo. All of it fits the calibration
 * text best, and other text worse. */
static const float AIM = 0.5f;

struct problem {
    const rq_tensor *matrix;
    const rq_moments *moments;
    const rq_band *band;
};

bool rq_can_calibrate(rq_encoding encoding) {
    return encoding.codec->grid && rq_encoding_is_writable(encoding);
}

/* Adds AIM · drift · H⁻¹ to the weights, which are [rows, cols]. `work` is left in any state. */
static void move_target(const rq_sheet *sheet, float *weights, size_t first, size_t rows) {
    const rq_moments *moments = sheet->moments;
    const size_t cols = sheet->cols;
    const float *pull = moments->drift + (moments->through_weights ? 0 : first * cols);
    if (moments->through_weights) {
        rq_gemm(rq_dense_of(sheet->codes[0], rows, cols), 1, rq_dense_of(weights, rows, cols),
                rq_dense_of(pull, cols, cols), false);
        pull = sheet->codes[0];
    }
    for (size_t i = 0; i < cols; i++)
        for (size_t r = 0; r < rows; r++)
            sheet->work[i][r] = pull[r * cols + moments->order[i]];
    rq_cholesky_solve(rq_dense_of(moments->factor, cols, cols),
                      rq_dense_part(rq_dense_of_lanes(sheet->work, cols), 0, 0, cols, rows));

    /* No weight moves out to where its group's offset or scale would overflow f16. */
    const float held = RQ_F16_MAX * (sheet->has_offset ? 1 : floorf(sheet->top / 2));
    for (size_t i = 0; i < cols; i++)
        for (size_t r = 0; r < rows; r++) {
            float *weight = &weights[r * cols + moments->order[i]];
            const float moved = *weight + AIM * sheet->work[i][r];
            *weight = fabsf(moved) <= held ? moved : *weight;
        }
}

/* A symmetric grid is taken from the encoder, which has just fitted it to the target. */
static void take_grids(const rq_sheet *sheet, const rq_band *band) {
    for (size_t col = 0; col < sheet->cols; col += sheet->group)
        for (size_t r = 0; r < band->rows; r++) {
            const rq_grid grid = band->encoding.codec->grid(band, r, col);
            sheet->scale[col / sheet->group][r] = grid.scale;
            sheet->lowest[col / sheet->group][r] = -ceilf(sheet->top / 2) * grid.scale;
        }
}

static void store(const rq_sheet *sheet, const rq_band *band, float *values) {
    for (size_t r = 0; r < band->rows; r++) {
        for (size_t col = 0; col < sheet->cols; col += sheet->group) {
            const rq_grid grid = {sheet->scale[col / sheet->group][r],
                                  sheet->lowest[col / sheet->group][r]};
            if (sheet->has_offset)
                band->encoding.codec->set_grid(band, r, col, grid);
            for (size_t k = col; k < rq_min(col + sheet->group, sheet->cols); k++)
                values[r * sheet->cols + k] = sheet->codes[k][r] * grid.scale + grid.lowest;
        }
    }
    rq_round(band, values, rq_isa_best());
    if (band->encoding.codec == &rq_unary)
        rq_unary_recount(band);
}

static bool begin_sheet(rq_sheet *sheet, const rq_moments *moments, rq_encoding encoding,
                        rq_arena *arena, rq_error *error) {
    const rq_lattice lattice = encoding.codec->lattice(encoding.option);
    const size_t cols = moments->size, group = lattice.group ? lattice.group : cols;
    const size_t groups = rq_ceil_div(cols, group);
    rq_lanes *lanes = rq_arena_buffer(arena, 3 * cols + 2 * groups, sizeof *lanes, error);
    if (!lanes)
        return false;
    *sheet = (rq_sheet){
        .moments = moments,
        .cols = cols,
        .group = group,
        .top =
            (float)(encoding.codec == &rq_unary ? 2 * encoding.option : (1U << lattice.bits) - 1),
        .has_offset = lattice.anchor == RQ_OFFSET,
        .target = lanes,
        .codes = lanes + cols,
        .work = lanes + 2 * cols,
        .scale = lanes + 3 * cols,
        .lowest = lanes + 3 * cols + groups,
    };
    return true;
}

static void solve_sheet(const rq_sheet *sheet, const rq_band *band, float *weights) {
    if (sheet->moments->drift)
        move_target(sheet, weights, band->first_row, band->rows);
    for (size_t k = 0; k < sheet->cols; k++)
        for (size_t r = 0; r < band->rows; r++)
            sheet->target[k][r] = weights[r * sheet->cols + k];
    if (sheet->has_offset) {
        rq_sheet_fit(sheet);
    } else {
        rq_encode(band, weights, RQ_SEARCH, rq_isa_best());
        take_grids(sheet, band);
    }
    rq_sheet_round(sheet);
    for (int sweep = 0; sweep < SWEEPS; sweep++)
        rq_sheet_polish(sheet);
    store(sheet, band, weights);
}

/* Each value meets H or its factor about three times. Fitting and rounding it is the rest. */
double rq_solving_work(size_t rows, size_t cols) {
    enum { PRODUCTS = 3, ROUNDING = 700 };
    return (double)rows * (double)cols * (double)(PRODUCTS * cols + ROUNDING);
}

static bool solve_rows(void *context, size_t index, rq_error *error) {
    const struct problem *problem = context;
    const rq_band band = rq_band_slice(problem->band, index * RQ_SHEET_ROWS, RQ_SHEET_ROWS);
    rq_arena arena = {0};
    rq_sheet sheet;
    float *weights = rq_arena_buffer(&arena, band.rows, band.cols * sizeof(float), error);
    const bool ok = weights &&
                    begin_sheet(&sheet, problem->moments, band.encoding, &arena, error) &&
                    rq_tensor_read(problem->matrix, band.first_row, band.rows, weights, error);
    if (ok)
        solve_sheet(&sheet, &band, weights);
    rq_arena_free(&arena);
    return ok &&
           rq_effort_add(problem->moments->effort, rq_solving_work(band.rows, band.cols), error);
}

bool rq_solve(const rq_tensor *matrix, const rq_moments *moments, const rq_band *band,
              rq_error *error) {
    return rq_parallel_for(rq_ceil_div(band->rows, RQ_SHEET_ROWS), solve_rows,
                           &(struct problem){matrix, moments, band}, error);
}
