/* The steps of rotated.c, solve.c and feedback.c, for thousands of rows at once. Arrays are by row
 * here, and nothing is padded. */
#include "convert/calibration/device_trellis.h"

#include "base/parallel.h"
#include "convert/calibration/solve.h"
#include "convert/calibration/solver.h"
#include "quant/trellis/search.h"

enum {
    SLICE_VALUES = 1 << 26, /* of a matrix on the device at a time */
    SEARCHES = 1024,        /* of streams at once: several for each processor of a large GPU */
};

struct work {
    const rq_tensor *matrix;
    const rq_algebra *algebra;
    const rq_hessian *hessian; /* or NULL */
    size_t height;             /* of a whole slice */
    rq_band band;              /* the slice in hand */
    float *values;             /* on the host: its rows, and at first the columns' factors */

    /* On the device. */
    float *for_weights, *for_inputs;
    rq_device_streams streams;
    rq_dense terms;
};

static void copy(const struct work *work, void *to, const void *from, size_t bytes) {
    work->algebra->copy(work->algebra->device, to, from, bytes);
}

static void assign(const struct work *work, rq_dense result, rq_dense from) {
    work->algebra->gather(work->algebra->device, result, from, NULL, NULL);
}

static void rotate(const struct work *work, rq_dense rows, const float *factors) {
    work->algebra->trellises->rotate(work->algebra->device, rows, factors);
}

static rq_dense square_at(const struct work *work, const float *values) {
    return rq_dense_of(values, work->band.cols, work->band.cols);
}

static rq_dense columns_of(rq_dense rows, size_t first, size_t count) {
    return rq_dense_part(rows, 0, first, rows.rows, count);
}

/* The rows' memory serves for the transposition. */
static bool factor(const struct work *work) {
    const rq_device_hessian *there = &work->hessian->on_device;
    const size_t cols = work->band.cols;
    const rq_dense half_turned = square_at(work, work->streams.target.values),
                   turned = square_at(work, there->factor);
    assign(work, half_turned, square_at(work, there->values));
    copy(work, there->staging, work->hessian->diagonal, cols * sizeof(float));
    assign(work, rq_diagonal(half_turned), rq_dense_of(there->staging, cols, 1));
    rotate(work, half_turned, work->for_inputs);
    assign(work, turned, rq_transposed(half_turned));
    rotate(work, turned, work->for_inputs);
    return work->algebra->cholesky(work->algebra->device, turned);
}

/* Leaves drift · H⁻¹ in the terms. The target is not rotated yet. */
static void find_moves(const struct work *work) {
    const rq_algebra *algebra = work->algebra;
    const rq_device_hessian *there = &work->hessian->on_device;
    const rq_band *band = &work->band;
    if (work->hessian->through_weights)
        algebra->gemm(algebra->device, work->terms, 1, work->streams.target,
                      square_at(work, there->drift), false);
    else
        assign(work, work->terms,
               rq_dense_of(there->drift + band->first_row * band->cols, band->rows, band->cols));
    rotate(work, work->terms, work->for_inputs);
    const rq_dense lower = square_at(work, there->factor);
    algebra->solve(algebra->device, lower, rq_transposed(work->terms));
    algebra->solve(algebra->device, rq_transposed(lower), rq_transposed(work->terms));
}

/* Rounds the later half of some streams, feeds its errors to the earlier half, and rounds that. The
 * last stream of all has had no errors fed to it, so its terms are not yet written. */
static void round_with_feedback(const struct work *work, size_t first, size_t count) {
    const rq_algebra *algebra = work->algebra;
    const rq_dense lower = square_at(work, work->hessian->on_device.factor);
    const bool has_terms = first + count < work->band.cols;
    if (count <= RQ_STREAM) {
        const rq_dense terms = columns_of(work->terms, first, count);
        rq_device_streams streams = work->streams;
        streams.target = columns_of(streams.target, first, count);
        streams.words += first / RQ_STREAM * rq_stream_words(streams.trellis->bits);
        if (has_terms)
            algebra->solve(algebra->device,
                           rq_transposed(rq_dense_part(lower, first, first, count, count)),
                           rq_transposed(terms));
        algebra->trellises->round(algebra->device, streams, has_terms ? terms.values : NULL,
                                  terms.values);
        return;
    }
    const size_t half = rq_round_up(count / 2, RQ_STREAM), middle = first + half,
                 rest = count - half;
    round_with_feedback(work, middle, rest);
    algebra->gemm(algebra->device, columns_of(work->terms, first, half), 1,
                  columns_of(work->terms, middle, rest),
                  rq_dense_part(lower, middle, first, rest, half), has_terms);
    round_with_feedback(work, first, half);
}

static bool read_block(void *context, size_t index, rq_error *error) {
    const struct work *work = context;
    const rq_band block = rq_band_slice(&work->band, index * RQ_ROW_BLOCK, RQ_ROW_BLOCK);
    return rq_tensor_read(work->matrix, block.first_row, block.rows,
                          work->values + index * RQ_ROW_BLOCK * block.cols, error);
}

static bool encode_slice(struct work *work, rq_error *error) {
    const rq_algebra *algebra = work->algebra;
    const rq_band *band = &work->band;
    const bool drifts = work->hessian && work->hessian->drift;
    work->streams.target.rows = work->terms.rows = band->rows;
    if (!rq_parallel_for(rq_ceil_div(band->rows, RQ_ROW_BLOCK), read_block, work, error))
        return false;
    copy(work, work->streams.target.values, work->values, band->rows * band->cols * sizeof(float));
    if (drifts)
        find_moves(work);
    rotate(work, work->streams.target, work->for_weights);
    algebra->trellises->fit(algebra->device, work->streams, drifts ? work->terms.values : NULL,
                            RQ_AIM);
    if (work->hessian)
        round_with_feedback(work, 0, band->cols);
    else
        algebra->trellises->round(algebra->device, work->streams, NULL, NULL);
    copy(work, band->parts[0], work->streams.words, rq_band_part_bytes(band, 0));
    copy(work, band->parts[1], work->streams.scales, rq_band_part_bytes(band, 1));
    return algebra->finish(algebra->device, error) &&
           (!work->hessian ||
            rq_effort_add(work->hessian->effort,
                          rq_solving_work(band->encoding, band->rows, band->cols), error));
}

static bool encode_slices(struct work *work, const rq_band *band, rq_error *error) {
    for (size_t first = 0; first < band->rows; first += work->height) {
        work->band = rq_band_slice(band, first, work->height);
        if (!encode_slice(work, error))
            return false;
    }
    return true;
}

/* The band has its column scales. Each array on the device is counted in floats. */
static bool begin(struct work *work, rq_hessian *hessian, rq_arena *arena, rq_error *error) {
    const rq_band *band = &work->band;
    const rq_trellis *trellis = band->encoding.codec->trellis;
    const size_t cols = band->cols, streams = rq_ceil_div(cols, RQ_STREAM);
    const size_t height = work->height = rq_min(band->rows, SLICE_VALUES / cols);
    const size_t row_words = streams * rq_stream_words(trellis->bits);
    const size_t searches = rq_min(height * streams, SEARCHES);
    const size_t rows = (hessian ? rq_max(2 * height, cols) : height) * cols;
    const size_t size = 2 * cols + rows + height * (row_words + 1) +
                        searches * RQ_STREAM * rq_state_count(trellis->bits) / sizeof(float);
    if (!(work->values = rq_arena_buffer(arena, height + 1, cols * sizeof(float), error)))
        return false;
    float *memory = hessian ? rq_hessian_reserve(hessian, size, error)
                            : work->algebra->allocate(work->algebra->device, size, error);
    if (!memory)
        return false;
    work->for_weights = memory;
    work->for_inputs = memory + cols;
    float *target = memory + 2 * cols, *scales = target + rows, *words = scales + height;
    work->streams = (rq_device_streams){trellis,
                                        rq_dense_of(target, height, cols),
                                        (uint16_t *)scales,
                                        (uint32_t *)words,
                                        row_words,
                                        (uint8_t *)(words + height * row_words),
                                        searches};
    work->terms = rq_dense_of(target + height * cols, height, cols);
    rq_trellis_factors(band, work->values, work->values + cols);
    copy(work, memory, work->values, 2 * cols * sizeof(float));
    return work->algebra->finish(work->algebra->device, error);
}

static bool factor_or_damp(const struct work *work, rq_hessian *hessian, rq_error *error) {
    for (int attempt = 1;; attempt++) {
        const bool is_definite = factor(work);
        if (!work->algebra->finish(work->algebra->device, error))
            return false;
        if (is_definite)
            return true;
        if (!rq_hessian_damp_more(hessian, attempt, error))
            return rq_fail_in(error, "%s: %s", rq_tensor_path(work->matrix), work->matrix->name);
    }
}

bool rq_solve_trellis_on_device(const rq_tensor *matrix, rq_hessian *hessian, const rq_band *band,
                                rq_error *error) {
    rq_arena arena = {0};
    const rq_algebra algebra = hessian->algebra;
    struct work work = {matrix, &algebra, hessian, .band = *band};
    const bool ok = rq_choose_column_scales(matrix, hessian, band, error) &&
                    begin(&work, hessian, &arena, error) && factor_or_damp(&work, hessian, error) &&
                    encode_slices(&work, band, error);
    rq_arena_free(&arena);
    return ok;
}

bool rq_encode_trellis_on_device(const rq_tensor *matrix, const rq_algebra *algebra,
                                 const rq_band *band, rq_error *error) {
    rq_arena arena = {0};
    struct work work = {matrix, algebra, .band = *band};
    rq_trellis_fit_columns(band, NULL, NULL);
    const bool ok = begin(&work, NULL, &arena, error) && encode_slices(&work, band, error);
    algebra->release(algebra->device);
    rq_arena_free(&arena);
    return ok;
}
