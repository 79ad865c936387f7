#include "formats/adapter/product.h"

#include "base/arith.h"
#include "base/simd/vector.h"

/* Enough sums to hide an FMA's latency, and few enough to stay in registers. */
enum { ROWS = 4, VECTORS = 2, TILE_COLS = VECTORS * LANES };

static void add_tile(const rq_product *product, size_t row, size_t col) {
    const size_t rows = rq_min(ROWS, product->rows - row);
    const float *left[ROWS], *right = product->right + col;
    for (size_t i = 0; i < ROWS; i++) /* a short tile repeats its last row */
        left[i] = product->left + (row + rq_min(i, rows - 1)) * product->left_stride;

    vf sums[ROWS][VECTORS] = {0};
    for (size_t r = 0; r < product->rank; r++, right += product->cols)
        for (size_t i = 0; i < ROWS; i++)
            for (size_t j = 0; j < VECTORS; j++)
                sums[i][j] = vf_fma(vf_splat(left[i][r]), vf_load(right + j * LANES), sums[i][j]);

    for (size_t i = 0; i < ROWS; i++)
        for (size_t j = 0; i < rows && j < VECTORS; j++) {
            float *values = product->values + (row + i) * product->values_stride + col + j * LANES;
            vf_store(values, vf_fma(vf_splat(product->scale), sums[i][j], vf_load(values)));
        }
}

void RQ_SIMD(rq_add_product)(const rq_product *product, size_t count) {
    for (size_t col = 0; col < count; col += TILE_COLS)
        for (size_t row = 0; row < product->rows; row += ROWS)
            add_tile(product, row, col);
}
