/* Matrices as f16 tiles, which follow each other row by row. */
#pragma once

#include "base/arith.h"
#include "requant.h"

enum { RQ_TILE_ROW_BYTES = 2 * RQ_TILE_COLS, RQ_TILE_BYTES = RQ_TILE_ROWS * RQ_TILE_ROW_BYTES };

/* Of a value in a matrix of `cols` columns. `col` is the first of its tile. */
static inline uint64_t rq_tile_offset(size_t row, size_t col, size_t cols) {
    const uint64_t tile = row / RQ_TILE_ROWS * rq_ceil_div(cols, RQ_TILE_COLS) + col / RQ_TILE_COLS;
    return tile * RQ_TILE_BYTES + row % RQ_TILE_ROWS * RQ_TILE_ROW_BYTES;
}
