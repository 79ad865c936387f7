#include "quant/grid/offset.h"

#include "quant/grid/simd/scale.h"
#include "quant/simd/step.h"

enum {
    TRIALS = RQ_COUNT(rq_offset_trials),
    TOGETHER = REGISTERS / 8, /* trials whose sums fit the registers */
    PAIR = 2,
};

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

INLINE void load_codes(vi codes[VECTORS], const uint8_t *stream, unsigned bits) {
    uint8_t bytes[RQ_SIMD_STEP];
    if (bits != 4 && bits != 8)
        rq_spread_block(bytes, stream, bits);
    for (size_t v = 0; v < VECTORS; v++)
        codes[v] = bits == 4 ? vi_load_nibbles(stream + v * LANES / 2)
                             : vi_load_u8((bits == 8 ? stream : bytes) + v * LANES);
}

INLINE void store_codes(uint8_t *stream, const vi codes[VECTORS], unsigned bits) {
    if (bits == 4) {
        store_step_nibbles(stream, codes);
        return;
    }
    uint64_t words[RQ_SIMD_STEP / 8];
    store_step_bytes(bits == 8 ? stream : (uint8_t *)words, codes);
    for (size_t i = 0; bits != 8 && i < RQ_COUNT(words); i++) {
        const uint64_t word = rq_gather_codes(words[i], bits);
        memcpy(stream + i * bits, &word, bits);
    }
}

/* Calls a kernel with the band's width as a constant. */
#define WITH_BITS(kernel, band, ...)  \
    switch (rq_offset_bits(band)) {   \
    case 2:                           \
        kernel(band, __VA_ARGS__, 2); \
        break;                        \
    case 3:                           \
        kernel(band, __VA_ARGS__, 3); \
        break;                        \
    case 4:                           \
        kernel(band, __VA_ARGS__, 4); \
        break;                        \
    case 5:                           \
        kernel(band, __VA_ARGS__, 5); \
        break;                        \
    case 6:                           \
        kernel(band, __VA_ARGS__, 6); \
        break;                        \
    default:                          \
        kernel(band, __VA_ARGS__, 8); \
    }

INLINE void decode(const rq_band *band, rq_span span, float *values, unsigned bits) {
    const uint8_t *stream = rq_offset_codes(band, span.row);
    const uint16_t *pair = rq_offset_grids(band, span.row);
    const size_t group = band->encoding.option;
    for (size_t k = 0; k < span.end; pair += 2) {
        const struct grid grid = stored_grid(pair);
        for (const size_t end = rq_min(k + group, span.end); k < end; k += RQ_SIMD_STEP) {
            vi codes[VECTORS];
            load_codes(codes, stream + k / 8 * bits, bits);
            /* q · s is exact, so fusing changes no bit. */
            for (size_t v = 0; v < VECTORS; v++)
                vf_store(values + k + v * LANES,
                         vf_fma(vf_from_int(codes[v]), grid.scale, grid.offset));
        }
    }
}

void RQ_SIMD(rq_offset_decode)(const rq_band *band, rq_span span, float *values) {
    WITH_BITS(decode, band, span, values)
}

/* Over a group's codes q and values x. */
struct sums {
    vf q, qq, qx;
};

INLINE void add_code(struct sums *sums, vf place, vf x) {
    const vf q = vf_round(place);
    sums->q += q;
    sums->qq = vf_fma(q, q, sums->qq);
    sums->qx = vf_fma(q, x, sums->qx);
}

INLINE struct grid least_squares(struct sums sums, vf sum_x, size_t size, vf *merit) {
    const float n = (float)size;
    const vf covariance = n * sums.qx - sums.q * sum_x;
    const vf scale = covariance / (n * sums.qq - sums.q * sums.q);
    *merit = covariance * scale;
    return (struct grid){scale, (sum_x - scale * sums.q) / n};
}

/* Trials share a pass, so that no sum waits for its own last step. The first pass also takes the
 * minimum off the values, and adds them up. No value lies past an end that a trial has not moved
 * in.
 */
INLINE void sum_trials(struct tile *tile, size_t first, float top, struct sums *sums, vf *sum_x) {
    const vf low = tile->low, range = tile->high - low;
    struct ruler rulers[TOGETHER];
    UNROLLED (i, TOGETHER) {
        const float moved = rq_offset_trials[first + i].low / top;
        const float kept = 1 - moved - rq_offset_trials[first + i].high / top;
        rulers[i] = ruler_of((struct grid){range * (kept / top), range * moved}, top);
    }
    for (size_t k = 0, size = tile->size; k < size; k++) {
        vf x = tile->x[k];
        if (!first) {
            tile->x[k] = x -= low;
            *sum_x += x;
        }
        UNROLLED (i, TOGETHER) {
            vf place = vf_fma(x, rulers[i].inverse, rulers[i].shift);
            if (rq_offset_trials[first + i].low > 0)
                place = vf_max(place, vf_splat(0));
            if (rq_offset_trials[first + i].high > 0)
                place = vf_min(place, vf_splat(top));
            add_code(&sums[first + i], place, x);
        }
    }
}

static struct grid storable(vf low, struct grid fitted, unsigned spared) {
    return (struct grid){vf_storable_scale(vf_abs(fitted.scale), spared),
                         vf_storable_offset(low + fitted.offset, spared)};
}

static struct grid grid_if_less(vf a, vf b, struct grid then, struct grid otherwise) {
    return (struct grid){vf_if_less(a, b, then.scale, otherwise.scale),
                         vf_if_less(a, b, then.offset, otherwise.offset)};
}

/* The first, unless the second has the smaller squared error. */
static struct grid better_of(const struct tile *tile, const struct grid stored[2], float top) {
    struct grid grids[2];
    struct ruler rulers[2];
    vf errors[2] = {0};
    UNROLLED (i, 2) {
        grids[i] = (struct grid){stored[i].scale, stored[i].offset - tile->low};
        rulers[i] = ruler_of(grids[i], top);
    }
    for (size_t k = 0; k < tile->size; k++)
        UNROLLED (i, 2) {
            const vf x = tile->x[k], q = vf_round(place_of(x, rulers[i]));
            const vf miss = vf_fma(q, grids[i].scale, grids[i].offset) - x;
            errors[i] = vf_fma(miss, miss, errors[i]);
        }
    return grid_if_less(errors[1], errors[0], stored[1], stored[0]);
}

static struct grid plain_grid(const struct tile *tile, float top) {
    return (struct grid){(tile->high - tile->low) / top, vf_splat(0)};
}

static struct grid best_trial(struct tile *tile, float top, vf *sum_x) {
    struct sums sums[TRIALS] = {0};
    vf sum = vf_splat(0);
    UNROLLED (pass, TRIALS / TOGETHER)
        sum_trials(tile, pass * TOGETHER, top, sums, &sum);
    struct grid best = plain_grid(tile, top);
    vf merit, best_merit = vf_splat(0);
    UNROLLED (i, TRIALS) {
        const struct grid fitted = least_squares(sums[i], sum, tile->size, &merit);
        best = grid_if_less(best_merit, merit, fitted, best);
        best_merit = vf_max(merit, best_merit);
    }
    *sum_x = sum;
    return best;
}

/* Improves the stored grids of tiles of one size, which share the pass of the second round. */
INLINE void search(struct tile *tiles, size_t count, float top, unsigned spared,
                   struct grid *grids) {
    struct ruler rulers[PAIR];
    vf sums_x[PAIR];
    UNROLLED (t, count)
        rulers[t] = ruler_of(best_trial(&tiles[t], top, &sums_x[t]), top);
    struct sums sums[PAIR] = {0};
    for (size_t k = 0; k < tiles->size; k++)
        UNROLLED (t, count)
            add_code(&sums[t], place_of(tiles[t].x[k], rulers[t]), tiles[t].x[k]);
    struct grid found[PAIR];
    UNROLLED (t, count)
        found[t] = storable(tiles[t].low, least_squares(sums[t], sums_x[t], tiles->size, &(vf){0}),
                            spared);
    UNROLLED (t, count)
        grids[t] = better_of(&tiles[t], (struct grid[]){grids[t], found[t]}, top);
}

INLINE void fit_groups(const rq_band *band, const float *values, rq_method method, size_t row,
                       size_t first, size_t count) {
    const float top = rq_offset_top(band);
    const unsigned spared = rq_spared_digits(band);
    struct tile tiles[PAIR];
    struct grid grids[PAIR];
    UNROLLED (t, count) {
        load_tile(&tiles[t], band, values, row, first + t);
        grids[t] = storable(tiles[t].low, plain_grid(&tiles[t], top), spared);
    }
    if (method == RQ_SEARCH)
        search(tiles, count, top, spared, grids);
    const size_t stride = 2 * rq_group_count(band);
    uint16_t *stored = rq_offset_grids(band, row) + 2 * first;
    UNROLLED (t, count) {
        scatter_f16(tiles, stored + 2 * t, stride, grids[t].scale);
        scatter_f16(tiles, stored + 2 * t + 1, stride, grids[t].offset);
    }
}

static void fit(const rq_band *band, const float *values, rq_method method) {
    const size_t paired = band->cols / band->encoding.option / PAIR * PAIR;
    for (size_t row = 0; row < band->rows; row += LANES) {
        for (size_t group = 0; group < paired; group += PAIR)
            fit_groups(band, values, method, row, group, PAIR);
        for (size_t group = paired; group < rq_group_count(band); group++)
            fit_groups(band, values, method, row, group, 1);
    }
}

INLINE void round_span(const rq_band *band, rq_span span, const float *values, unsigned bits) {
    uint8_t *stream = rq_offset_codes(band, span.row);
    const uint16_t *pair = rq_offset_grids(band, span.row);
    const size_t group = band->encoding.option;
    const float top = rq_offset_top(band);
    for (size_t k = 0; k < span.end; pair += 2) {
        const struct ruler ruler = ruler_of(stored_grid(pair), top);
        for (const size_t end = rq_min(k + group, span.end); k < end; k += RQ_SIMD_STEP) {
            vi codes[VECTORS];
            for (size_t v = 0; v < VECTORS; v++)
                codes[v] = vi_round(place_of(vf_load(values + k + v * LANES), ruler));
            store_codes(stream + k / 8 * bits, codes, bits);
        }
    }
}

void RQ_SIMD(rq_offset_round)(const rq_band *band, rq_span span, const float *values) {
    WITH_BITS(round_span, band, span, values)
}

const rq_kernels RQ_SIMD(rq_offset) = {
    .decode = RQ_SIMD(rq_offset_decode), .fit = fit, .round = RQ_SIMD(rq_offset_round)};
