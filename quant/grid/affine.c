#include "quant/grid/affine.h"

enum { BITS_AT = RQ_GROUP_BITS, ANCHOR_AT = BITS_AT + 4 };

rq_encoding rq_affine_encoding(rq_lattice lattice) {
    return (rq_encoding){&rq_affine, (unsigned)lattice.group | lattice.bits << BITS_AT |
                                         lattice.anchor << ANCHOR_AT};
}

static rq_lattice lattice(rq_encoding encoding) {
    const unsigned option = encoding.option;
    return (rq_lattice){rq_group_in(option), option >> BITS_AT & 15, option >> ANCHOR_AT};
}

static rq_grid grid_at(const rq_band *band, size_t row, size_t col) {
    const rq_affine_grid grid =
        rq_affine_grids(band, row)[col / rq_group_in(band->encoding.option)];
    return (rq_grid){grid.scale, grid.offset - grid.zero * grid.scale};
}

static void decode(const rq_band *band, rq_span span, float *values) {
    const uint8_t *codes = rq_affine_codes(band, span.row);
    const rq_affine_grid *grids = rq_affine_grids(band, span.row);
    for (size_t k = span.begin; k < span.end; k++)
        values[k] = rq_affine_value(grids[k / rq_group_in(band->encoding.option)], codes[k]);
}

static const rq_kernels reference = {.decode = decode};

const rq_codec rq_affine = {
    .name = "affine",
    .parts = {{".codes", RQ_U8, RQ_PER_WEIGHT, 8}, {".grids", RQ_F32, RQ_PER_GROUP, 3}},
    .kernels = RQ_VARIANTS(&reference, &rq_affine),
    .lattice = lattice,
    .grid = grid_at,
};
