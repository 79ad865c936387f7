#include "formats/adapter/update.h"

#include <math.h>

#include "formats/adapter/product.h"
#include "quant/stats.h"

/* The right factor is read this many values at a time, so memory does not grow with the rank. */
enum { TILE_VALUES = 1 << 17, MIN_TILE_RANKS = 8 };

struct view {
    rq_tensor base;
    const rq_update *updates;
    const float *column_gains; /* NULL unless the magnitudes are by column */
};

struct block {
    size_t row, col, rows, cols;
};

/* What reading one band needs. */
struct buffers {
    rq_scratch values, left, right, stored, decoded;
};

static void free_buffers(struct buffers *buffers) {
    rq_scratch_free(&buffers->values);
    rq_scratch_free(&buffers->left);
    rq_scratch_free(&buffers->right);
    rq_scratch_free(&buffers->stored);
    rq_scratch_free(&buffers->decoded);
}

/* Decodes `count` runs of `length` values that start `stride` apart, and joins them. */
static bool read_runs(const rq_tensor *tensor, uint64_t first, size_t length, size_t count,
                      size_t stride, rq_scratch *stored, rq_scratch *floats, rq_error *error) {
    const size_t width = rq_dtype_bits(tensor->encoding.option) / 8, total = length * count;
    const rq_extent *extent = &tensor->parts[0];
    if (!rq_scratch_reserve(stored, total * width, error) ||
        !rq_scratch_reserve(floats, total * sizeof(float), error) ||
        !rq_file_gather(extent->file, extent->offset + first * width,
                        (length == stride ? total : length) * width, length == stride ? 1 : count,
                        stride * width, stored->data, error))
        return false;
    const rq_isa isa = rq_isa_best();
    rq_decode(&(rq_band){tensor->encoding, 0, 1, total, {stored->data}}, floats->data, isa);
    return isfinite(rq_peak(floats->data, total, isa)) ||
           rq_fail(error, "%s: %s holds NaN or infinity", rq_tensor_path(tensor), tensor->name);
}

static bool read_factor(const rq_factor *factor, struct block block, struct buffers *buffers,
                        rq_scratch *result, rq_error *error) {
    const uint64_t first =
        factor->first + block.row * factor->row_stride + block.col * factor->col_stride;
    if (factor->tensor && factor->col_stride == 1)
        return read_runs(factor->tensor, first, block.cols, block.rows, factor->row_stride,
                         &buffers->stored, result, error);

    /* Otherwise the runs go along the shorter stride, and the block is picked out of them. */
    const bool by_row = factor->row_stride > factor->col_stride;
    const size_t step = by_row ? factor->col_stride : factor->row_stride;
    const size_t length = ((by_row ? block.cols : block.rows) - 1) * step + 1;
    if (!rq_scratch_reserve(result, block.rows * block.cols * sizeof(float), error) ||
        (factor->tensor &&
         !read_runs(factor->tensor, first, length, by_row ? block.rows : block.cols,
                    by_row ? factor->row_stride : factor->col_stride, &buffers->stored,
                    &buffers->decoded, error)))
        return false;
    const float *runs = buffers->decoded.data;
    float *to = result->data;
    for (size_t i = 0; i < block.rows; i++)
        for (size_t j = 0; j < block.cols; j++)
            *to++ = !factor->tensor ? 1
                    : by_row        ? runs[i * length + j * step]
                                    : runs[j * length + i * step];
    return true;
}

/* Leaves the rows of W + scale · left · right in the buffers' `values`. */
static bool read_sum(const struct view *view, size_t matrix, size_t first_row, size_t rows,
                     struct buffers *buffers, rq_error *error) {
    const rq_update *update = &view->updates[matrix];
    const size_t cols = rq_tensor_cols(&view->base), rank = update->rank;
    if (!rq_scratch_reserve(&buffers->values, rows * cols * sizeof(float), error) ||
        !rq_tensor_read(&view->base, matrix * rq_tensor_rows(&view->base) + first_row, rows,
                        buffers->values.data, error))
        return false;
    if (!rank)
        return true;
    if (!read_factor(&update->left, (struct block){first_row, 0, rows, rank}, buffers,
                     &buffers->left, error))
        return false;

    /* A tile is a run of the file: some of the ranks or, in an embedding's factor, of the columns.
     */
    const bool by_rank = update->right.col_stride == 1;
    const size_t ranks = by_rank ? rq_max(TILE_VALUES / cols, MIN_TILE_RANKS) : rank;
    const size_t width = by_rank ? cols : rq_round_up(TILE_VALUES / rank, RQ_PRODUCT_STEP);
    for (size_t r = 0; r < rank; r += ranks)
        for (size_t col = 0; col < cols; col += width) {
            const struct block tile = {r, col, rq_min(ranks, rank - r), rq_min(width, cols - col)};
            if (!read_factor(&update->right, tile, buffers, &buffers->right, error))
                return false;
            const rq_product product = {
                .values = (float *)buffers->values.data + col,
                .left = (float *)buffers->left.data + r,
                .right = buffers->right.data,
                .values_stride = cols,
                .left_stride = rank,
                .rows = rows,
                .rank = tile.rows,
                .cols = tile.cols,
                .scale = update->scale,
            };
            rq_add_product(&product, rq_isa_best());
        }
    return true;
}

static bool scale_rows(const rq_tensor *magnitudes, const rq_band *band, struct buffers *buffers,
                       rq_error *error) {
    if (!read_runs(magnitudes, band->first_row, band->rows, 1, 0, &buffers->stored,
                   &buffers->decoded, error))
        return false;
    const rq_isa isa = rq_isa_best();
    const float *norms = buffers->decoded.data;
    for (size_t i = 0; i < band->rows; i++) {
        float *row = (float *)buffers->values.data + i * band->cols;
        rq_stats squares = {0};
        rq_measure(&squares, row, row, 1, band->cols, isa);
        const float gain = (float)(norms[i] / sqrt(squares.signal));
        for (size_t k = 0; k < band->cols; k++)
            row[k] *= gain;
    }
    return true;
}

static void scale_columns(const float *gains, const rq_band *band, float *values) {
    for (size_t i = 0; i < band->rows; i++)
        for (size_t k = 0; k < band->cols; k++)
            *values++ *= gains[k];
}

static bool read_updated(const void *state, size_t matrix, const rq_band *band, rq_error *error) {
    const struct view *view = state;
    const rq_tensor *magnitudes = view->updates[matrix].magnitudes;
    struct buffers buffers = {0};
    bool ok = read_sum(view, matrix, band->first_row, band->rows, &buffers, error);
    if (ok && view->column_gains)
        scale_columns(view->column_gains, band, buffers.values.data);
    else if (ok && magnitudes)
        ok = scale_rows(magnitudes, band, &buffers, error);
    if (ok)
        rq_encode(band, buffers.values.data, RQ_RTN, rq_isa_best());
    free_buffers(&buffers);
    return ok;
}

/* No band holds a whole column, so their norms take a pass of their own. */
static bool find_column_gains(struct view *view, rq_arena *arena, rq_error *error) {
    const rq_encoding floats = rq_plain_encoding(RQ_F32);
    const rq_tiling tiling = rq_tiling_of(&view->base.shape, floats, floats);
    double *squares = rq_arena_alloc(arena, tiling.cols, sizeof *squares, error);
    float *gains = rq_arena_alloc(arena, tiling.cols, sizeof *gains, error);
    struct buffers buffers = {0};
    bool ok = squares && gains &&
              rq_decode_tensor(view->updates->magnitudes, gains, rq_isa_best(), error);
    for (size_t i = 0; ok && i < tiling.count; i++) {
        const rq_window window = rq_tiling_window(&tiling, i);
        ok = read_sum(view, 0, window.first_row, window.rows, &buffers, error);
        const float *values = buffers.values.data;
        for (size_t row = 0; ok && row < window.rows; row++, values += tiling.cols)
            for (size_t k = 0; k < tiling.cols; k++)
                squares[k] += (double)values[k] * values[k];
    }
    for (size_t k = 0; ok && k < tiling.cols; k++)
        gains[k] = (float)(gains[k] / sqrt(squares[k]));
    free_buffers(&buffers);
    view->column_gains = gains;
    return ok;
}

bool rq_view_updated(rq_tensor *tensor, const rq_update *updates, rq_arena *arena,
                     rq_error *error) {
    if (rq_tensor_cols(tensor) > RQ_MAX_COLS)
        return rq_fail(error, "%s: %s: its rows are past the limit of %d values",
                       rq_tensor_path(tensor), tensor->name, RQ_MAX_COLS);
    struct view *view = rq_arena_alloc(arena, 1, sizeof *view, error);
    if (!view)
        return false;
    *view = (struct view){*tensor, .updates = updates};
    if (updates->magnitudes && updates->by_column && !find_column_gains(view, arena, error))
        return false;

    const bool quantized = rq_tensor_is_quantized(tensor);
    if (quantized && !(tensor->stored_as =
                           rq_arena_printf(arena, error, "%s+lora", rq_tensor_label(tensor).text)))
        return false;
    tensor->stored_bytes = rq_tensor_bytes(tensor);
    if (quantized || !rq_encoding_is_writable(tensor->encoding))
        tensor->encoding = rq_plain_encoding(RQ_F32);
    tensor->read = read_updated;
    tensor->state = view;
    tensor->reads_any_cut = false;
    rq_drop_hashes(tensor);
    tensor->unturned = NULL;
    return true;
}
