/* The rounder's steps, for any number of lanes. A block's scale is chosen as the solver reaches it,
 * so that it suits the very values that are then rounded. A row block's `scales` are as stored, and
 * its `codes` are E2M1 values. */
#pragma once

#include "quant/fp4/search.h"

/* Where columns weigh very differently, a scale that is further off can hit those that matter. */
static inline struct format widened_format(const rq_band *band) {
    struct format format = format_of(band);
    if (rq_fp4_has_global(band)) {
        format.first -= 2;
        format.last += 2;
    }
    return format;
}

static inline void fit_block(const rq_row_block *block, size_t first, size_t count,
                             const rq_lanes *values, const float *weights) {
    const struct format format = widened_format(&block->band);
    float shares[RQ_MXFP4_BLOCK];
    normalize(shares, weights, 1, count);
    for (size_t row = 0; row < block->band.rows; row += LANES) {
        vf x[RQ_MXFP4_BLOCK];
        for (size_t k = 0; k < format.block; k++)
            x[k] = vf_load(values[k] + row);
        vf_store(block->scales[first / count] + row, search(&format, x, shares));
    }
}

static inline void round_column(const rq_row_block *block, size_t col, rq_lanes *values) {
    const struct format format = format_of(&block->band);
    for (size_t row = 0; row < block->band.rows; row += LANES) {
        const vf scale = vf_load(block->scales[col / format.block] + row) / format.global;
        const vf level = level_for(vf_load(*values + row), 1 / scale);
        vf_store(block->codes[col] + row, level);
        vf_store(*values + row, level * scale);
    }
}

/* Searches again, for the values that each column would take if it alone could move. The move is
 * kept only where the full loss falls. */
static inline void refit_rows(const rq_row_block *block, const struct format *format,
                              const rq_local_loss *loss, const float *weights, size_t row) {
    const rq_dense hessian = loss->hessian;
    const size_t size = format->block;
    rq_lanes *codes = block->codes + loss->first;
    float *scales = block->scales[loss->first / size] + row;
    const vf old = vf_load(scales), zero = vf_splat(0);
    vf values[RQ_MXFP4_BLOCK], wanted[RQ_MXFP4_BLOCK], levels[RQ_MXFP4_BLOCK];
    vf changes[RQ_MXFP4_BLOCK], pulls[RQ_MXFP4_BLOCK];
    for (size_t k = 0; k < size; k++) {
        values[k] = vf_load(codes[k] + row) * (old / format->global);
        wanted[k] =
            values[k] - vf_load(loss->slopes[k] + row) / hessian.values[k * (hessian.stride + 1)];
    }
    const vf stored = search(format, wanted, weights), scale = stored / format->global;
    for (size_t k = 0; k < size; k++) {
        levels[k] = level_for(wanted[k], 1 / scale);
        changes[k] = levels[k] * scale - values[k];
        pulls[k] = zero;
    }
    add_product(pulls, hessian, changes);

    vf rise = zero;
    for (size_t k = 0; k < size; k++)
        rise = vf_fma(changes[k], 2 * vf_load(loss->slopes[k] + row) + pulls[k], rise);
    vf_store(scales, vf_if_less(rise, zero, stored, old));
    for (size_t k = 0; k < size; k++) {
        float *code = codes[k] + row, *error = loss->errors[k] + row,
              *slope = loss->slopes[k] + row;
        vf_store(code, vf_if_less(rise, zero, levels[k], vf_load(code)));
        vf_store(error, vf_load(error) + vf_if_less(rise, zero, changes[k], zero));
        vf_store(slope, vf_load(slope) + vf_if_less(rise, zero, pulls[k], zero));
    }
}

static inline void refit(const rq_row_block *block, const rq_local_loss *loss) {
    const struct format format = widened_format(&block->band);
    float weights[RQ_MXFP4_BLOCK];
    normalize(weights, loss->hessian.values, loss->hessian.stride + 1, format.block);
    for (size_t row = 0; row < block->band.rows; row += LANES)
        refit_rows(block, &format, loss, weights, row);
}
