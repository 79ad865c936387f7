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

/* No column outweighs the lightest of its group by more. An f16 grid cannot hit a value more
 * closely than this asks, and the sums below would lose the other columns' digits. */
static const float MAX_WEIGHT_RATIO = 4096;

struct group {
    const rq_lanes *values;
    size_t size;
    float top;
    float weights[RQ_MAX_GROUP]; /* which add up to 1 */
    rq_lanes low, high, mean;
};

static void survey(struct group *group, const float *weights) {
    float lightest = INFINITY, total = 0;
    for (size_t k = 0; k < group->size; k++)
        lightest = fminf(lightest, weights[k]);
    for (size_t k = 0; k < group->size; k++)
        total += group->weights[k] = fminf(weights[k] / lightest, MAX_WEIGHT_RATIO);
    for (size_t r = 0; r < RQ_ROW_BLOCK; r++) {
        group->low[r] = group->high[r] = group->values[0][r];
        group->mean[r] = 0;
    }
    for (size_t k = 0; k < group->size; k++) {
        const float weight = group->weights[k] /= total, *x = group->values[k];
        for (size_t r = 0; r < RQ_ROW_BLOCK; r++) {
            group->low[r] = x[r] < group->low[r] ? x[r] : group->low[r];
            group->high[r] = x[r] > group->high[r] ? x[r] : group->high[r];
            group->mean[r] += weight * x[r];
        }
    }
}

/* The least-squares grids for the codes that a trial gives. They pass through the mean, at
 * `centre`, and `merit` is the variance that they explain. */
struct fitted {
    rq_lanes scale, centre, merit;
};

/* The trial's ends lie `below` and `above` steps within the extremes. */
static void try_grid(const struct group *group, float below, float above, struct fitted *best) {
    rq_lanes step, inverse, lowest, pivot, q1 = {0}, qq = {0}, qx = {0};
    for (size_t r = 0; r < RQ_ROW_BLOCK; r++) {
        step[r] = (group->high[r] - group->low[r]) / (group->top + below + above);
        inverse[r] = rq_inverse(step[r]);
        lowest[r] = group->low[r] + below * step[r];
        pivot[r] = (group->mean[r] - lowest[r]) * inverse[r]; /* keeps the sums from cancelling */
    }
    for (size_t k = 0; k < group->size; k++) {
        const float weight = group->weights[k], *x = group->values[k];
        for (size_t r = 0; r < RQ_ROW_BLOCK; r++) {
            const float q = nearest_code((x[r] - lowest[r]) * inverse[r], group->top) - pivot[r];
            q1[r] += weight * q;
            qq[r] += weight * q * q;
            qx[r] += weight * q * (x[r] - group->mean[r]);
        }
    }
    for (size_t r = 0; r < RQ_ROW_BLOCK; r++) {
        const float scale = qx[r] / (qq[r] - q1[r] * q1[r]), merit = scale * qx[r];
        const bool wins = merit > best->merit[r] && scale < 2 * step[r];
        best->scale[r] = wins ? scale : best->scale[r];
        best->centre[r] = wins ? pivot[r] + q1[r] : best->centre[r];
        best->merit[r] = wins ? merit : best->merit[r];
    }
}

static void fit_group(const struct group *group, unsigned spared, struct grids grids) {
    static const float moves[] = {-0.3f, 0, 0.25f, 0.55f, 0.9f};
    struct fitted best;
    for (size_t r = 0; r < RQ_ROW_BLOCK; r++) {
        best.scale[r] = (group->high[r] - group->low[r]) / group->top;
        best.centre[r] = (group->mean[r] - group->low[r]) * rq_inverse(best.scale[r]);
        best.merit[r] = 0;
    }
    for (size_t trial = 0; trial < RQ_COUNT(moves) * RQ_COUNT(moves); trial++)
        try_grid(group, moves[trial % RQ_COUNT(moves)], moves[trial / RQ_COUNT(moves)], &best);
    for (size_t r = 0; r < RQ_ROW_BLOCK; r++) {
        grids.scale[r] = rq_storable_scale(best.scale[r], spared);
        const float lowest = group->mean[r] - best.centre[r] * grids.scale[r];
        grids.lowest[r] =
            rq_storable_offset(fabsf(lowest) <= RQ_F16_MAX ? lowest : group->low[r], spared);
    }
}

static void fit_with_offset(const rq_row_block *block, size_t first, size_t count,
                            const rq_lanes *values, const float *weights) {
    for (size_t k = 0; k < count; k += block->group) {
        struct group group = {values + k, rq_min(block->group, count - k),
                              .top = top_code(block->band.encoding)};
        survey(&group, weights + k);
        fit_group(&group, rq_spared_digits(&block->band), grids_at(block, first + k));
    }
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
 * both are rounded as they are stored. */
static void refit_with_offset(const rq_row_block *block, const rq_local_loss *loss) {
    const rq_lanes *codes = block->codes + loss->first;
    rq_lanes pulled[RQ_MAX_GROUP], qq = {0}, q1 = {0}, qs = {0}, s1 = {0}, by, shift;
    float sums[RQ_MAX_GROUP], total = 0;
    /* In f32, since the differences below cancel where one column outweighs the rest. */
    rq_gemm(rq_dense_of_lanes(pulled, loss->count), 1, loss->hessian,
            rq_dense_of_lanes(codes, loss->count), false);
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
    const unsigned spared = rq_spared_digits(&block->band);
    float *scale = grids.scale, *lowest = grids.lowest;
    for (size_t r = 0; r < RQ_ROW_BLOCK; r++) {
        const float mean = q1[r] / total;
        const float fitted = scale[r] - (qs[r] - mean * s1[r]) / (qq[r] - mean * q1[r]);
        const float a = rq_storable_offset(fitted, spared) - scale[r];
        const float b =
            rq_storable_offset(lowest[r] - s1[r] / total - mean * a, spared) - lowest[r];
        const bool pays =
            fabsf(a) < scale[r] / 2 &&
            a * (a * qq[r] + 2 * (b * q1[r] + qs[r])) + b * (b * total + 2 * s1[r]) < 0;
        scale[r] = rq_storable_offset(scale[r] + (by[r] = pays ? a : 0), spared);
        lowest[r] = rq_storable_offset(lowest[r] + (shift[r] = pays ? b : 0), spared);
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

void rq_grid_store_with_grids(const rq_row_block *block) {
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
    .store = rq_grid_store_with_grids,
};
