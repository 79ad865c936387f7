#include "formats/tiling.h"

#include "base/arith.h"

enum {
    BAND_VALUES = 1 << 18,
    BAND_STEP = 32,  /* the rows of a panel in the CPU back end */
    STRIP_ROWS = 16, /* the lanes of the widest vector */
    RECUT_COLS = 4096,
};

rq_tiling rq_tiling_of(const rq_shape *shape, rq_encoding a, rq_encoding b) {
    const size_t values = rq_shape_count(shape);
    if (!values)
        return (rq_tiling){0};

    rq_tiling tiling;
    tiling.cols = shape->rank ? shape->dims[shape->rank - 1] : 1;
    const bool matrices_stay = shape->rank == 2 || (shape->rank == 3 && shape->dims[1] > 1);
    if (a.codec != &rq_plain || b.codec != &rq_plain ||
        (matrices_stay && tiling.cols <= RQ_MAX_COLS)) {
        tiling.matrix_rows = shape->dims[shape->rank - 2];
    } else {
        if (tiling.cols > RQ_MAX_COLS)
            tiling.cols = 1;
        tiling.matrix_rows = values / tiling.cols;
        for (; tiling.cols < RECUT_COLS && tiling.matrix_rows % 2 == 0; tiling.matrix_rows /= 2)
            tiling.cols *= 2;
    }
    const size_t step = rq_max(BAND_STEP, rq_max(rq_encode_step(a), rq_encode_step(b)));
    tiling.band_rows = rq_max(BAND_VALUES / tiling.cols / step, 1) * step;
    const size_t matrices = values / tiling.cols / tiling.matrix_rows;
    tiling.count = matrices * rq_ceil_div(tiling.matrix_rows, tiling.band_rows);
    return tiling;
}

rq_window rq_tiling_window(const rq_tiling *tiling, size_t index) {
    const size_t per_matrix = rq_ceil_div(tiling->matrix_rows, tiling->band_rows);
    const size_t first_row = index % per_matrix * tiling->band_rows;
    return (rq_window){
        .matrix = index / per_matrix,
        .matrix_rows = tiling->matrix_rows,
        .first_row = first_row,
        .rows = rq_min(tiling->band_rows, tiling->matrix_rows - first_row),
        .cols = tiling->cols,
    };
}

size_t rq_strip_rows(rq_encoding encoding) {
    return rq_max(rq_encode_step(encoding), STRIP_ROWS);
}

rq_band rq_window_band(const rq_window *window, rq_encoding encoding) {
    return (rq_band){encoding, window->first_row, window->rows, window->cols, {0}};
}

uint64_t rq_window_offset(const rq_window *window, rq_encoding encoding, int part) {
    const rq_band matrix = {encoding, 0, window->matrix_rows, window->cols, {0}};
    const rq_band band = rq_window_band(window, encoding);
    return window->matrix * rq_band_part_bytes(&matrix, part) + rq_band_part_offset(&band, part);
}

uint64_t rq_window_start(const rq_window *window) {
    return (window->matrix * window->matrix_rows + window->first_row) * window->cols;
}
