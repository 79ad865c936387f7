#include "quant/grid/affine.h"

#include "base/simd/vector.h"

static void decode(const rq_band *band, rq_span span, float *values) {
    const uint8_t *codes = rq_affine_codes(band, span.row);
    const size_t group = rq_group_in(band->encoding.option);
    const rq_affine_grid *grids = rq_affine_grids(band, span.row);
    for (size_t k = 0; k < span.end; grids++) {
        const rq_affine_grid grid = *grids;
        const size_t end = rq_min(k + group, span.end);
        for (; k + LANES <= end; k += LANES)
            vf_store(values + k,
                     (vf_from_int(vi_load_u8(codes + k)) - grid.zero) * grid.scale + grid.offset);
        /* Other people's groups have any size. */
        for (; k < end; k++)
            values[k] = rq_affine_value(grid, codes[k]);
    }
}

const rq_kernels RQ_SIMD(rq_affine) = {.decode = decode};
