#include "quant/int4.h"

#include "quant/simd/scale.h"

struct grid {
    vf scale, offset;
};

/* Takes a value to its place on a grid with one FMA. */
struct ruler {
    vf inverse, shift;
};

static struct ruler ruler_of(struct grid grid) {
    const vf inverse = vf_inverse(grid.scale);
    return (struct ruler){inverse, -grid.offset * inverse};
}

static vf place_of(vf x, struct ruler ruler) {
    return vf_clamp(vf_fma(x, ruler.inverse, ruler.shift), 0, 15);
}

static struct grid stored_grid(const uint16_t *pair) {
    return (struct grid){vf_splat_f16(pair[0]), vf_splat_f16(pair[1])};
}

static void decode(const rq_band *band, rq_span span, float *values) {
    const uint8_t *codes = rq_int4_codes(band, span.row);
    const uint16_t *pair = rq_int4_grids(band, span.row);
    for (size_t k = 0; k < span.end; pair += 2) {
        const struct grid grid = stored_grid(pair);
        /* q · s is exact, so fusing changes no bit. */
        for (const size_t end = rq_min(k + band->encoding.option, span.end); k < end; k += LANES)
            vf_store(values + k,
                     vf_fma(vf_from_int(vi_load_nibbles(codes + k / 2)), grid.scale, grid.offset));
    }
}

static struct grid refit(const struct tile *tile, vf sum_x, struct grid start, vf *merit) {
    const struct ruler ruler = ruler_of(start);
    vf sum_q = vf_splat(0), sum_qq = sum_q, sum_qx = sum_q;
    for (size_t k = 0; k < tile->size; k++) {
        const vf q = vf_round(place_of(tile->x[k], ruler));
        sum_q += q;
        sum_qq = vf_fma(q, q, sum_qq);
        sum_qx = vf_fma(q, tile->x[k], sum_qx);
    }
    const float n = (float)tile->size;
    const vf covariance = n * sum_qx - sum_q * sum_x;
    const vf scale = covariance / (n * sum_qq - sum_q * sum_q);
    *merit = covariance * scale;
    return (struct grid){scale, (sum_x - scale * sum_q) / n};
}

static struct grid storable(vf low, struct grid fitted) {
    return (struct grid){vf_storable_scale(vf_abs(fitted.scale)),
                         vf_round_to_f16(low + fitted.offset)};
}

static vf squared_error(const struct tile *tile, vf low, struct grid stored) {
    stored.offset -= low;
    const struct ruler ruler = ruler_of(stored);
    vf sum = vf_splat(0);
    for (size_t k = 0; k < tile->size; k++) {
        const vf x = tile->x[k];
        const vf miss = vf_fma(vf_round(place_of(x, ruler)), stored.scale, stored.offset) - x;
        sum = vf_fma(miss, miss, sum);
    }
    return sum;
}

static struct grid grid_if_less(vf a, vf b, struct grid then, struct grid otherwise) {
    return (struct grid){vf_if_less(a, b, then.scale, otherwise.scale),
                         vf_if_less(a, b, then.offset, otherwise.offset)};
}

static struct grid fit_tile(struct tile *tile, rq_method method) {
    vf low, high;
    tile_extremes(tile, &low, &high);
    const vf range = high - low;
    struct grid best = {range / 15.0f, vf_splat(0)};
    const struct grid plain = storable(low, best);
    if (method == RQ_RTN)
        return plain;

    vf sum = vf_splat(0);
    for (size_t k = 0; k < tile->size; k++)
        sum += tile->x[k] -= low;
    vf merit, best_merit = vf_splat(0);
    for (size_t i = 0; i < RQ_COUNT(rq_int4_trials); i++) {
        const float moved = rq_int4_trials[i].low, kept = 1 - moved - rq_int4_trials[i].high;
        const struct grid fitted =
            refit(tile, sum, (struct grid){range * (kept / 15), range * moved}, &merit);
        best = grid_if_less(best_merit, merit, fitted, best);
        best_merit = vf_max(merit, best_merit);
    }
    const struct grid found = storable(low, refit(tile, sum, best, &merit));
    return grid_if_less(squared_error(tile, low, found), squared_error(tile, low, plain), found,
                        plain);
}

static void fit(const rq_band *band, const float *values, rq_method method) {
    const size_t groups = rq_group_count(band);
    struct tile tile;
    for (size_t row = 0; row < band->rows; row += LANES)
        for (size_t group = 0; group < groups; group++) {
            load_tile(&tile, band, values, row, group);
            const struct grid grid = fit_tile(&tile, method);
            uint16_t *pair = rq_int4_grids(band, row) + 2 * group;
            scatter_f16(&tile, pair, 2 * groups, grid.scale);
            scatter_f16(&tile, pair + 1, 2 * groups, grid.offset);
        }
}

static void round_span(const rq_band *band, rq_span span, const float *values) {
    uint8_t *codes = rq_int4_codes(band, span.row);
    const uint16_t *pair = rq_int4_grids(band, span.row);
    for (size_t k = 0; k < span.end; pair += 2) {
        const struct ruler ruler = ruler_of(stored_grid(pair));
        for (const size_t end = rq_min(k + band->encoding.option, span.end); k < end; k += LANES)
            vi_store_nibbles(codes + k / 2, vi_round(place_of(vf_load(values + k), ruler)));
    }
}

const rq_kernels RQ_SIMD(rq_int4) = {decode, fit, round_span};
