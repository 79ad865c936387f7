#include "quant/grid/rounder.h"

#include "quant/codec.h"

/* A group's grid in each row. Codes run from 0 to the top, and stand for lowest + code · scale. */
struct grids {
    float *scale, *lowest;
};

static struct grids grids_at(const rq_row_block *block, size_t col) {
    rq_lanes *pair = block->scales + col / block->group * 2;
    return (struct grids){pair[0], pair[1]};
}

static float top_code(rq_encoding encoding) {
    return (float)(rq_levels_of(encoding) - 1);
}

static bool has_offset(rq_encoding encoding) {
    return rq_lattice_of(encoding).anchor == RQ_OFFSET;
}

/* Adding and taking away 2^23 rounds, in a way that every compiler vectorizes. NaN becomes 0. */
static inline float nearest_code(float place, float top) {
    place = place > 0 ? place : 0;
    return (place < top ? place : top) + 0x1p23f - 0x1p23f;
}

float rq_grid_largest(rq_encoding encoding) {
    return RQ_F16_MAX * (has_offset(encoding) ? 1 : floorf(top_code(encoding) / 2));
}

void rq_grid_fit_centred(const rq_row_block *block, size_t first, size_t count,
                         const rq_lanes *values, const float *weights) {
    (void)values, (void)weights;
    const rq_band *band = &block->band;
    const float zero = ceilf(top_code(band->encoding) / 2);
    rq_fit(band, block->rows, RQ_SEARCH, rq_isa_best());
    for (size_t col = first; col < first + count; col += block->group) {
        const struct grids grids = grids_at(block, col);
        for (size_t r = 0; r < band->rows; r++) {
            grids.scale[r] = band->encoding.codec->grid(band, r, col).scale;
            grids.lowest[r] = -zero * grids.scale[r];
        }
    }
}

struct group {
    const rq_lanes *values;
    const float *weights;
    size_t size;
    float top;
};

static void weigh_error(struct group group, struct grids trial, float *restrict sums) {
    rq_lanes inverse;
    for (size_t r = 0; r < RQ_ROW_BLOCK; r++) {
        inverse[r] = rq_inverse(trial.scale[r]);
        sums[r] = 0;
    }
    for (size_t k = 0; k < group.size; k++)
        for (size_t r = 0; r < RQ_ROW_BLOCK; r++) {
            const float x = group.values[k][r] - trial.lowest[r];
            const float miss = nearest_code(x * inverse[r], group.top) * trial.scale[r] - x;
            sums[r] += group.weights[k] * miss * miss;
        }
}

static void fit_group(struct group group, struct grids best) {
    /* How far each end moves in, in steps. */
    static const float moves[] = {0, 0.25f, 0.5f, 0.8f, 1.2f};
    rq_lanes low, high, least, scale, lowest, errors;
    for (size_t r = 0; r < RQ_ROW_BLOCK; r++) {
        low[r] = least[r] = INFINITY;
        high[r] = -INFINITY;
    }
    for (size_t k = 0; k < group.size; k++)
        for (size_t r = 0; r < RQ_ROW_BLOCK; r++) {
            low[r] = group.values[k][r] < low[r] ? group.values[k][r] : low[r];
            high[r] = group.values[k][r] > high[r] ? group.values[k][r] : high[r];
        }
    for (size_t trial = 0; trial < RQ_COUNT(moves) * RQ_COUNT(moves); trial++) {
        const float below = moves[trial % RQ_COUNT(moves)], above = moves[trial / RQ_COUNT(moves)];
        for (size_t r = 0; r < RQ_ROW_BLOCK; r++) {
            scale[r] = (high[r] - low[r]) / (group.top + below + above);
            lowest[r] = low[r] + below * scale[r];
        }
        weigh_error(group, (struct grids){scale, lowest}, errors);
        for (size_t r = 0; r < RQ_ROW_BLOCK; r++)
            if (errors[r] < least[r]) {
                least[r] = errors[r];
                best.scale[r] = scale[r];
                best.lowest[r] = lowest[r];
            }
    }
    for (size_t r = 0; r < RQ_ROW_BLOCK; r++) {
        best.scale[r] = rq_storable_scale(best.scale[r]);
        best.lowest[r] = rq_round_to_f16(best.lowest[r]);
    }
}

static void fit_with_offset(const rq_row_block *block, size_t first, size_t count,
                            const rq_lanes *values, const float *weights) {
    const float top = top_code(block->band.encoding);
    for (size_t k = 0; k < count; k += block->group)
        fit_group((struct group){values + k, weights + k, rq_min(block->group, count - k), top},
                  grids_at(block, first + k));
}

void rq_grid_round(const rq_row_block *block, size_t col, rq_lanes *values) {
    const struct grids grids = grids_at(block, col);
    const float top = top_code(block->band.encoding);
    float *restrict codes = block->codes[col], *restrict x = *values;
    for (size_t r = 0; r < RQ_ROW_BLOCK; r++) {
        codes[r] = nearest_code((x[r] - grids.lowest[r]) / grids.scale[r], top);
        x[r] = codes[r] * grids.scale[r] + grids.lowest[r];
    }
}

/* The loss is quadratic in a grid's scale and offset. A move is kept only if it still pays once
 * both are rounded to f16. */
static void refit_with_offset(const rq_row_block *block, const rq_local_loss *loss) {
    const rq_lanes *codes = block->codes + loss->first;
    rq_lanes pulled[RQ_MAX_GROUP], qq = {0}, q1 = {0}, qs = {0}, s1 = {0}, by, shift;
    float sums[RQ_MAX_GROUP], total = 0;
    block->algebra->gemm(block->algebra->device, rq_dense_of_lanes(pulled, loss->count), 1,
                         loss->hessian, rq_dense_of_lanes(codes, loss->count), false);
    for (size_t k = 0; k < loss->count; k++) {
        sums[k] = 0;
        for (size_t j = 0; j < loss->count; j++)
            sums[k] += loss->hessian.values[k * loss->hessian.stride + j];
        total += sums[k];
        for (size_t r = 0; r < RQ_ROW_BLOCK; r++) {
            qq[r] += codes[k][r] * pulled[k][r];
            q1[r] += pulled[k][r];
            qs[r] += codes[k][r] * loss->slopes[k][r];
            s1[r] += loss->slopes[k][r];
        }
    }
    const struct grids grids = grids_at(block, loss->first);
    float *scale = grids.scale, *lowest = grids.lowest;
    for (size_t r = 0; r < RQ_ROW_BLOCK; r++) {
        const float mean = q1[r] / total;
        const float fitted = scale[r] - (qs[r] - mean * s1[r]) / (qq[r] - mean * q1[r]);
        const float a = rq_round_to_f16(fitted) - scale[r];
        const float b = rq_round_to_f16(lowest[r] - s1[r] / total - mean * a) - lowest[r];
        const bool pays =
            fabsf(a) < scale[r] / 2 &&
            a * (a * qq[r] + 2 * (b * q1[r] + qs[r])) + b * (b * total + 2 * s1[r]) < 0;
        scale[r] = rq_round_to_f16(scale[r] + (by[r] = pays ? a : 0));
        lowest[r] = rq_round_to_f16(lowest[r] + (shift[r] = pays ? b : 0));
    }
    for (size_t k = 0; k < loss->count; k++) {
        float *restrict errors = loss->errors[k], *restrict slopes = loss->slopes[k];
        for (size_t r = 0; r < RQ_ROW_BLOCK; r++) {
            errors[r] += by[r] * codes[k][r] + shift[r];
            slopes[r] += by[r] * pulled[k][r] + shift[r] * sums[k];
        }
    }
}

/* The band has the scales, so rounding what the codes stand for finds them again. */
void rq_grid_store(const rq_row_block *block) {
    const size_t cols = block->band.cols;
    for (size_t col = 0; col < cols; col += block->group) {
        const struct grids grids = grids_at(block, col);
        const size_t end = rq_min(col + block->group, cols);
        for (size_t r = 0; r < block->band.rows; r++)
            for (size_t k = col; k < end; k++)
                block->rows[r * cols + k] = block->codes[k][r] * grids.scale[r] + grids.lowest[r];
    }
    rq_round(&block->band, block->rows, rq_isa_best());
}

static void store_with_offset(const rq_row_block *block) {
    const rq_band *band = &block->band;
    for (size_t col = 0; col < band->cols; col += block->group) {
        const struct grids grids = grids_at(block, col);
        for (size_t r = 0; r < band->rows; r++)
            band->encoding.codec->set_grid(band, r, col,
                                           (rq_grid){grids.scale[r], grids.lowest[r]});
    }
    rq_grid_store(block);
}

const rq_rounder rq_centred_grid_rounder = RQ_CENTRED_GRID_ROUNDER(rq_grid_store);

const rq_rounder rq_offset_grid_rounder = {
    .round_cols = 1,
    .scales_per_group = 2,
    .largest = rq_grid_largest,
    .fit = fit_with_offset,
    .round = rq_grid_round,
    .refit = refit_with_offset,
    .store = store_with_offset,
};
