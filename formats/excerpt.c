/* The public API's reads of parts of a tensor. */
#include <inttypes.h>
#include <string.h>

#include "formats/tensor.h"

bool rq_tensor_gather(const rq_tensor *tensor, const uint64_t *rows, size_t count, float *values,
                      rq_error *error) {
    for (size_t done = 0, run; done < count; done += run) {
        for (run = 1; done + run < count && rows[done + run] == rows[done] + run;)
            run++;
        if (!rq_tensor_read(tensor, rows[done], run, values + done * rq_tensor_cols(tensor), error))
            return false;
    }
    return true;
}

bool rq_tensor_read_tile(const rq_tensor *tensor, uint64_t expert, uint64_t row, uint64_t col,
                         float *values, rq_error *error) {
    const size_t rows = rq_tensor_rows(tensor), cols = rq_tensor_cols(tensor);
    const rq_shape *shape = &tensor->shape;
    if (row % RQ_TILE_ROWS || col % RQ_TILE_COLS)
        return rq_fail_usage(error, "a tile starts at a multiple of %d rows and of %d columns",
                             RQ_TILE_ROWS, RQ_TILE_COLS);
    if (shape->rank < 2 || shape->rank > 3 || expert >= (shape->rank == 3 ? shape->dims[0] : 1) ||
        row >= rows || col >= cols)
        return rq_fail_usage(error, "%s is %s, so it has no tile at %" PRIu64 ",%" PRIu64,
                             tensor->name, rq_shape_label(shape).text, row, col);

    memset(values, 0, sizeof(float[RQ_TILE_ROWS][RQ_TILE_COLS]));
    const size_t height = rq_min(RQ_TILE_ROWS, rows - row);
    const size_t step = rq_min(rq_ceil_div(RQ_MAX_COLS, cols), height);
    rq_scratch strip = {0};
    bool ok = rq_scratch_reserve(&strip, step * cols * sizeof(float), error);
    for (size_t i = 0; ok && i < height; i++) {
        if (i % step == 0)
            ok = rq_tensor_read(tensor, expert * rows + row + i, rq_min(step, height - i),
                                strip.data, error);
        if (ok)
            memcpy(values + i * RQ_TILE_COLS, (float *)strip.data + i % step * cols + col,
                   rq_min(RQ_TILE_COLS, cols - col) * sizeof(float));
    }
    rq_scratch_free(&strip);
    return ok;
}
