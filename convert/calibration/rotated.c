#include "convert/calibration/rotated.h"

#include "base/parallel.h"
#include "quant/trellis/rotation.h"
#include "quant/trellis/trellis.h"

enum { SAMPLED_ROWS = 1024, TILE = 16 };

/* Each row has a scale of its own, so each counts alike. No column is left at zero. */
static bool find_variances(const rq_tensor *matrix, float *variances, float *row, rq_error *error) {
    const size_t rows = rq_tensor_rows(matrix), cols = rq_tensor_cols(matrix);
    const size_t count = rq_min(rows, SAMPLED_ROWS);
    for (size_t k = 0; k < cols; k++)
        variances[k] = 1;
    for (size_t i = 0; i < count; i++) {
        if (!rq_tensor_read(matrix, rq_share(rows, i, count), 1, row, error))
            return false;
        double mean = 0;
        for (size_t k = 0; k < cols; k++)
            mean += (double)row[k] * row[k] / (double)cols;
        for (size_t k = 0; mean > 0 && k < cols; k++)
            variances[k] += (float)((double)row[k] * row[k] / mean);
    }
    return true;
}

bool rq_choose_column_scales(const rq_tensor *matrix, rq_hessian *hessian, const rq_band *band,
                             rq_error *error) {
    if (!rq_hessian_lend_factor(hessian, error))
        return rq_fail_in(error, "%s: %s", rq_tensor_path(matrix), matrix->name);
    rq_scratch scratch = {0};
    const bool ok = rq_scratch_reserve(&scratch, 2 * band->cols * sizeof(float), error) &&
                    find_variances(matrix, scratch.data, (float *)scratch.data + band->cols, error);
    if (ok)
        rq_trellis_fit_columns(band, hessian->diagonal, scratch.data);
    rq_scratch_free(&scratch);
    return ok;
}

void rq_rotate_rows(rq_dense rows, const float *factors) {
    for (float *row = rows.values; row < rows.values + rows.rows * rows.stride; row += rows.stride)
        rq_rotate(row, row, factors, rows.cols, rq_isa_best());
}

struct turning {
    const rq_hessian *hessian;
    const float *factors;
    rq_dense square; /* of the padded factor */
    rq_isa isa;
};

static void rotate_original_row(void *context, size_t i) {
    const struct turning *work = context;
    const size_t size = work->hessian->size;
    float *row = work->square.values + i * work->square.stride;
    memcpy(row, work->hessian->values + i * size, size * sizeof *row);
    row[i] = work->hessian->diagonal[i];
    rq_rotate(row, row, work->factors, size, work->isa);
}

static void transpose_tiles(void *context, size_t index) {
    const rq_dense square = ((const struct turning *)context)->square;
    const size_t first = index * TILE, end = rq_min(first + TILE, square.rows);
    for (size_t left = 0; left < end; left += TILE)
        for (size_t i = first; i < end; i++)
            for (size_t j = left; j < rq_min(left + TILE, i); j++) {
                const float below = square.values[i * square.stride + j];
                square.values[i * square.stride + j] = square.values[j * square.stride + i];
                square.values[j * square.stride + i] = below;
            }
}

static void rotate_row_again(void *context, size_t i) {
    const struct turning *work = context;
    float *row = work->square.values + i * work->square.stride;
    rq_rotate(row, row, work->factors, work->square.cols, work->isa);
}

/* The rotation spreads H's largest directions over all its entries, where bf16 would lose the rest.
 * So this is in f32. The padding has nothing to do with any other column. */
static bool factor(const rq_hessian *hessian, const rq_rotated *rotated) {
    const size_t size = hessian->size, padded = rotated->hessian.size;
    const rq_dense whole = rq_dense_of(hessian->factor, padded, padded);
    struct turning work = {hessian, rotated->for_inputs, rq_dense_part(whole, 0, 0, size, size),
                           rq_isa_best()};
    rq_parallel_each(size, rotate_original_row, &work);
    rq_parallel_each(rq_ceil_div(size, TILE), transpose_tiles, &work);
    rq_parallel_each(size, rotate_row_again, &work);
    for (size_t i = size; i < padded; i++) {
        memset(whole.values + i * padded, 0, padded * sizeof(float));
        whole.values[i * (padded + 1)] = 1;
    }
    return rq_openblas.cholesky(NULL, whole);
}

bool rq_rotate_problem(rq_rotated *rotated, const rq_tensor *matrix, rq_hessian *hessian,
                       const rq_band *band, rq_arena *arena, rq_error *error) {
    const size_t cols = band->cols, padded = rq_round_up(cols, RQ_STREAM);
    float *factors = rq_arena_alloc(arena, 2 * cols, sizeof *factors, error);
    uint32_t *order = rq_arena_alloc(arena, padded, sizeof *order, error);
    if (!factors || !order || !rq_choose_column_scales(matrix, hessian, band, error) ||
        !rq_hessian_fetch(hessian, error))
        return false;
    rq_trellis_factors(band, factors, factors + cols);
    for (uint32_t i = 0; i < padded; i++)
        order[i] = i;
    *rotated = (rq_rotated){{.size = padded,
                             .drift = hessian->drift,
                             .through_weights = hessian->through_weights,
                             .effort = hessian->effort,
                             .algebra = hessian->algebra,
                             .factor = hessian->factor,
                             .order = order},
                            factors,
                            factors + cols};
    for (int attempt = 1; !factor(hessian, rotated); attempt++)
        if (!rq_hessian_damp_more(hessian, attempt, error))
            return rq_fail_in(error, "%s: %s", rq_tensor_path(matrix), matrix->name);
    return rq_effort_add(hessian->effort, rq_rotating_work(band->rows, cols), error);
}

double rq_rotating_work(size_t rows, size_t cols) {
    enum { READING = 200 };
    return rq_factoring_work(cols) + READING * (double)(rq_min(rows, SAMPLED_ROWS) * cols);
}
