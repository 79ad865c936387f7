/* The reference for the search: the SIMD kernels' source, in plain C. */
#define RQ_ONE_LANE
#include "quant/grid/rounder.h"
#include "quant/grid/zero_point_fit.h"

static void fit_rows(const rq_row_block *block, size_t first, size_t count, const rq_lanes *values,
                     const float *weights) {
    static rq_zero_point_fitter *const variants[] = RQ_VARIANTS(fit_weighted, rq_fit_zero_points);
    (void)first, (void)count, (void)values;
    variants[block->isa](block, weights);
}

static float largest(rq_encoding encoding) {
    (void)encoding;
    return RQ_F16_MAX / 2; /* the offset reaches a little further than the values */
}

const rq_rounder rq_zero_point_rounder = {
    .round_cols = 1,
    .scales_per_group = 2,
    .largest = largest,
    .fit = fit_rows,
    .round = rq_grid_round,
    .store = rq_grid_store_with_grids,
};

static rq_lattice lattice(rq_encoding encoding) {
    return (rq_lattice){encoding.option, 4, RQ_ZERO_POINT};
}

/* Another format's grid may have a negative scale, or an offset that has been rounded. */
static void set_grid(const rq_band *band, size_t row, size_t col, rq_grid grid) {
    const float zero = rq_nearest_code(-grid.lowest * rq_inverse(grid.scale), 0, RQ_INT4_TOP);
    rq_offset_set_grid(band, row, col, (rq_grid){grid.scale, -zero * grid.scale});
}

static const rq_kernels reference = {
    .decode = rq_offset_decode, .fit = fit, .round = rq_offset_round};

/* z has four digits, so f16 holds z · s where s spares as many. */
const rq_codec rq_int4_asymmetric = {
    RQ_LIKE_INT4,       .variant = ":asym",
    .spared_digits = 4, .kernels = RQ_VARIANTS(&reference, &rq_zero_point),
    .lattice = lattice, .set_grid = set_grid,
};
