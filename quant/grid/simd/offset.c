#include "quant/grid/offset.h"

#include "quant/grid/simd/scale.h"

enum { VECTORS = RQ_SIMD_STEP / LANES };

struct grid {
    vf scale, offset;
};

/* Takes a value to its place on a grid with one FMA. */
struct ruler {
    vf inverse, shift;
    float top;
};

static struct ruler ruler_of(struct grid grid, float top) {
    const vf inverse = vf_inverse(grid.scale);
    return (struct ruler){inverse, -grid.offset * inverse, top};
}

static vf place_of(vf x, struct ruler ruler) {
    return vf_clamp(vf_fma(x, ruler.inverse, ruler.shift), 0, ruler.top);
}

static struct grid stored_grid(const uint16_t *pair) {
    return (struct grid){vf_splat_f16(pair[0]), vf_splat_f16(pair[1])};
}

static void load_codes(vi codes[VECTORS], const uint8_t *stream, unsigned bits) {
    uint8_t bytes[RQ_SIMD_STEP];
    if (bits != 4)
        rq_spread_block(bytes, stream, bits);
    for (size_t v = 0; v < VECTORS; v++)
        codes[v] =
            bits == 4 ? vi_load_nibbles(stream + v * LANES / 2) : vi_load_u8(bytes + v * LANES);
}

static void store_codes(uint8_t *stream, const vi codes[VECTORS], unsigned bits) {
    if (bits == 4) {
        for (size_t v = 0; v < VECTORS; v++)
            vi_store_nibbles(stream + v * LANES / 2, codes[v]);
        return;
    }
    uint64_t words[RQ_SIMD_STEP / 8];
    for (size_t v = 0; v < VECTORS; v++)
        vi_store_low_bytes((uint8_t *)words + v * LANES, codes[v]);
    for (size_t i = 0; i < RQ_COUNT(words); i++) {
        const uint64_t word = rq_gather_codes(words[i], bits);
        for (size_t byte = 0; byte < bits; byte++)
            *stream++ = (uint8_t)(word >> 8 * byte);
    }
}

void RQ_SIMD(rq_offset_decode)(const rq_band *band, rq_span span, float *values) {
    const uint8_t *stream = rq_offset_codes(band, span.row);
    const uint16_t *pair = rq_offset_grids(band, span.row);
    const unsigned bits = rq_offset_bits(band);
    for (size_t k = 0; k < span.end; pair += 2) {
        const struct grid grid = stored_grid(pair);
        for (const size_t end = rq_min(k + band->encoding.option, span.end); k < end;
             k += RQ_SIMD_STEP) {
            vi codes[VECTORS];
            load_codes(codes, stream + k / 8 * bits, bits);
            /* q · s is exact, so fusing changes no bit. */
            for (size_t v = 0; v < VECTORS; v++)
                vf_store(values + k + v * LANES,
                         vf_fma(vf_from_int(codes[v]), grid.scale, grid.offset));
        }
    }
}

static struct grid refit(const struct tile *tile, vf sum_x, struct grid start, float top,
                         vf *merit) {
    const struct ruler ruler = ruler_of(start, top);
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

static struct grid storable(vf low, struct grid fitted, unsigned spared) {
    return (struct grid){vf_storable_scale(vf_abs(fitted.scale), spared),
                         vf_storable_offset(low + fitted.offset, spared)};
}

static vf squared_error(const struct tile *tile, vf low, struct grid stored, float top) {
    stored.offset -= low;
    const struct ruler ruler = ruler_of(stored, top);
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

static struct grid fit_tile(struct tile *tile, float top, unsigned spared, rq_method method) {
    vf low, high;
    tile_extremes(tile, &low, &high);
    const vf range = high - low;
    struct grid best = {range / top, vf_splat(0)};
    const struct grid plain = storable(low, best, spared);
    if (method == RQ_RTN)
        return plain;

    vf sum = vf_splat(0);
    for (size_t k = 0; k < tile->size; k++)
        sum += tile->x[k] -= low;
    vf merit, best_merit = vf_splat(0);
    for (size_t i = 0; i < RQ_COUNT(rq_offset_trials); i++) {
        const float moved = rq_offset_trials[i].low / top;
        const float kept = 1 - moved - rq_offset_trials[i].high / top;
        const struct grid fitted =
            refit(tile, sum, (struct grid){range * (kept / top), range * moved}, top, &merit);
        best = grid_if_less(best_merit, merit, fitted, best);
        best_merit = vf_max(merit, best_merit);
    }
    const struct grid found = storable(low, refit(tile, sum, best, top, &merit), spared);
    return grid_if_less(squared_error(tile, low, found, top), squared_error(tile, low, plain, top),
                        found, plain);
}

static void fit(const rq_band *band, const float *values, rq_method method) {
    const size_t groups = rq_group_count(band);
    struct tile tile;
    for (size_t row = 0; row < band->rows; row += LANES)
        for (size_t group = 0; group < groups; group++) {
            load_tile(&tile, band, values, row, group);
            const struct grid grid =
                fit_tile(&tile, rq_offset_top(band), rq_spared_digits(band), method);
            uint16_t *pair = rq_offset_grids(band, row) + 2 * group;
            scatter_f16(&tile, pair, 2 * groups, grid.scale);
            scatter_f16(&tile, pair + 1, 2 * groups, grid.offset);
        }
}

void RQ_SIMD(rq_offset_round)(const rq_band *band, rq_span span, const float *values) {
    uint8_t *stream = rq_offset_codes(band, span.row);
    const uint16_t *pair = rq_offset_grids(band, span.row);
    const unsigned bits = rq_offset_bits(band);
    const float top = rq_offset_top(band);
    for (size_t k = 0; k < span.end; pair += 2) {
        const struct ruler ruler = ruler_of(stored_grid(pair), top);
        for (const size_t end = rq_min(k + band->encoding.option, span.end); k < end;
             k += RQ_SIMD_STEP) {
            vi codes[VECTORS];
            for (size_t v = 0; v < VECTORS; v++)
                codes[v] = vi_round(place_of(vf_load(values + k + v * LANES), ruler));
            store_codes(stream + k / 8 * bits, codes, bits);
        }
    }
}

const rq_kernels RQ_SIMD(rq_offset) = {
    .decode = RQ_SIMD(rq_offset_decode), .fit = fit, .round = RQ_SIMD(rq_offset_round)};
