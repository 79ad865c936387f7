#include "quant/grid/offset.h"

#include "quant/grid/rounder.h"

struct grid {
    float scale, offset;
};

static struct grid stored_grid(const rq_band *band, size_t row, size_t col) {
    const uint16_t *pair = rq_offset_grids(band, row) + col / band->encoding.option * 2;
    return (struct grid){rq_f16_to_float(pair[0]), rq_f16_to_float(pair[1])};
}

void rq_offset_decode(const rq_band *band, rq_span span, float *values) {
    const uint8_t *codes = rq_offset_codes(band, span.row);
    const unsigned bits = rq_offset_bits(band);
    for (size_t k = span.begin; k < span.end; k++) {
        const size_t byte = k * bits / 8, shift = k * bits % 8;
        const unsigned pair = codes[byte] | (shift + bits > 8 ? codes[byte + 1] << 8 : 0);
        const struct grid grid = stored_grid(band, span.row, k);
        values[k] = (float)(pair >> shift & ((1U << bits) - 1)) * grid.scale + grid.offset;
    }
}

static float code_of(float x, struct grid grid, float top) {
    const float inverse = rq_inverse(grid.scale);
    return rq_nearest_code(fmaf(x, inverse, -grid.offset * inverse), 0, top);
}

/* A group's values less their minimum, which keeps the sums below from cancelling. */
struct group {
    float x[RQ_MAX_GROUP];
    size_t size;
    float low, sum, top;
    unsigned spared;
};

/* The least-squares grid for the codes that `start` gives. `merit` grows with the share of the
 * group's variance that it explains, and is NaN where all codes are equal. */
static struct grid refit(const struct group *group, struct grid start, float *merit) {
    float sum_q = 0, sum_qq = 0, sum_qx = 0;
    for (size_t k = 0; k < group->size; k++) {
        const float q = code_of(group->x[k], start, group->top);
        sum_q += q;
        sum_qq = fmaf(q, q, sum_qq);
        sum_qx = fmaf(q, group->x[k], sum_qx);
    }
    const float n = (float)group->size, covariance = n * sum_qx - sum_q * group->sum;
    const float scale = covariance / (n * sum_qq - sum_q * sum_q);
    *merit = covariance * scale;
    return (struct grid){scale, (group->sum - scale * sum_q) / n};
}

static struct grid storable(const struct group *group, struct grid fitted) {
    return (struct grid){rq_storable_scale(fabsf(fitted.scale), group->spared),
                         rq_storable_offset(group->low + fitted.offset, group->spared)};
}

static float squared_error(const struct group *group, struct grid stored) {
    stored.offset -= group->low;
    float sum = 0;
    for (size_t k = 0; k < group->size; k++) {
        const float x = group->x[k];
        const float miss = fmaf(code_of(x, stored, group->top), stored.scale, stored.offset) - x;
        sum = fmaf(miss, miss, sum);
    }
    return sum;
}

static struct grid fit_group(const rq_band *band, const float *x, size_t size, rq_method method) {
    const float top = rq_offset_top(band);
    struct group group = {.size = size, .top = top, .spared = rq_spared_digits(band)};
    float high;
    rq_extremes(x, size, &group.low, &high);
    const float range = high - group.low;
    struct grid best = {range / top, 0};
    const struct grid plain = storable(&group, best);
    if (method == RQ_RTN)
        return plain;

    for (size_t k = 0; k < size; k++) {
        group.x[k] = x[k] - group.low;
        group.sum += group.x[k];
    }
    float merit, best_merit = 0;
    for (size_t i = 0; i < RQ_COUNT(rq_offset_trials); i++) {
        const float low = rq_offset_trials[i].low / top,
                    kept = 1 - low - rq_offset_trials[i].high / top;
        const struct grid fitted =
            refit(&group, (struct grid){range * (kept / top), range * low}, &merit);
        if (best_merit < merit) {
            best_merit = merit;
            best = fitted;
        }
    }
    /* Refitting moves some values to other codes, so a second round gains 0.05 dB. */
    const struct grid found = storable(&group, refit(&group, best, &merit));
    return squared_error(&group, found) < squared_error(&group, plain) ? found : plain;
}

static void fit(const rq_band *band, const float *values, rq_method method) {
    const size_t size = band->encoding.option, cols = band->cols;
    for (size_t row = 0; row < band->rows; row++) {
        uint16_t *pair = rq_offset_grids(band, row);
        for (size_t k = 0; k < cols; k += size, pair += 2) {
            const struct grid grid =
                fit_group(band, values + row * cols + k, rq_min(size, cols - k), method);
            pair[0] = rq_float_to_f16(grid.scale);
            pair[1] = rq_float_to_f16(grid.offset);
        }
    }
}

void rq_offset_round(const rq_band *band, rq_span span, const float *values) {
    uint8_t *codes = rq_offset_codes(band, span.row);
    const unsigned bits = rq_offset_bits(band);
    for (size_t k = span.begin; k < span.end; k++) {
        const size_t byte = k * bits / 8, shift = k * bits % 8;
        const unsigned code =
            (unsigned)code_of(values[k], stored_grid(band, span.row, k), rq_offset_top(band));
        codes[byte] = (uint8_t)((shift ? codes[byte] : 0) | code << shift);
        if (shift + bits > 8)
            codes[byte + 1] = (uint8_t)(code >> (8 - shift));
    }
}

rq_grid rq_offset_grid(const rq_band *band, size_t row, size_t col) {
    const struct grid grid = stored_grid(band, row, col);
    return (rq_grid){grid.scale, grid.offset};
}

void rq_offset_set_grid(const rq_band *band, size_t row, size_t col, rq_grid grid) {
    uint16_t *pair = rq_offset_grids(band, row) + col / band->encoding.option * 2;
    pair[0] = rq_float_to_f16(grid.scale);
    pair[1] = rq_float_to_f16(grid.lowest);
}

static rq_lattice lattice(rq_encoding encoding) {
    return (rq_lattice){encoding.option, encoding.codec->parts[0].size, RQ_OFFSET};
}

static void read_codes(const rq_band *band, size_t row, uint8_t *codes) {
    const uint8_t *stream = rq_offset_codes(band, row);
    const unsigned bits = rq_offset_bits(band);
    for (size_t k = 0, cols = band->cols; k < cols; k += 32)
        rq_spread_block(codes + k, stream + k / 8 * bits, bits);
}

static const rq_kernels reference = {
    .decode = rq_offset_decode, .fit = fit, .round = rq_offset_round};

#define OFFSET_TRAITS(bits)                                                                \
    .name = "int" #bits, .option_kind = RQ_GROUP_OPTION, .default_option = 64,             \
    .parts = {{".q" #bits, RQ_U8, RQ_PER_WEIGHT, bits}, {".sm", RQ_F16, RQ_PER_GROUP, 2}}, \
    .kernels = RQ_VARIANTS(&reference, &rq_offset), .rounder = &rq_offset_grid_rounder,    \
    .lattice = lattice, .grid = rq_offset_grid, .set_grid = rq_offset_set_grid,            \
    .read_codes = read_codes

/* A row and its twin. The last argument is the first one's offers. */
#define OFFSET_CODECS(id, bits, suffix, ...)                                                \
    extern const rq_codec id;                                                               \
    const rq_codec id##_bf16 = {OFFSET_TRAITS(bits), .variant = suffix ":bf16",             \
                                .decodes_as = &(id), .spared_digits = RQ_BF16_SPARES};      \
    const rq_codec id = {OFFSET_TRAITS(bits), .variant = "" suffix, .for_bf16 = &id##_bf16, \
                         .offers = __VA_ARGS__}

#define OFFERS(...)                                                       \
    {                                                                     \
        [RQ_FOR_BUDGETS] = RQ_EVERY_GROUP, [RQ_FOR_ADVICE] = __VA_ARGS__, \
        [RQ_FOR_CARRYING] = RQ_EVERY_GROUP                                \
    }

OFFSET_CODECS(rq_int3, 3, "", OFFERS({0}));
OFFSET_CODECS(rq_int4, 4, "", OFFERS({2, {64, 32}}));
OFFSET_CODECS(rq_int5, 5, "", OFFERS({1, {64}}));
OFFSET_CODECS(rq_int6, 6, "", OFFERS({1, {64}}));

/* These are MLX's. */
OFFSET_CODECS(rq_int2, 2, "", {{0}});
OFFSET_CODECS(rq_int8_offset, 8, ":offset", {[RQ_FOR_CARRYING] = RQ_EVERY_GROUP});
