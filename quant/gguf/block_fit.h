/* Chooses what a block stores: d and dmin, and each group's multiple and min. Each lane has a block
 * of its own. */
#pragma once

#include "quant/gguf/group_fit.h"

enum { MAX_GROUPS = RQ_GGUF_MAX_BLOCK / RQ_GGUF_MIN_GROUP, UNIT_TRIALS = 6 };

struct blocks {
    const rq_gguf_type *type;
    struct levels levels;
    size_t group_count;
    vf x[RQ_GGUF_MAX_BLOCK];
    struct group groups[MAX_GROUPS];
};

/* Either the scales of a block's groups or their mins, as whole multiples of an f16. */
struct tier {
    vf unit;
    vf multiples[MAX_GROUPS];
    float lowest, highest; /* of the multiples */
};

struct choice {
    struct tier scales, mins;
};

static inline vf nearest_multiple(const struct tier *tier, vf ratio) {
    return vf_nearest_code(ratio, tier->lowest, tier->highest);
}

/* Gives the sum of the squared misses. */
static inline vf set_unit(struct tier *tier, vf unit, const vf *wanted, size_t count) {
    const vf inverse = vf_inverse(unit);
    vf sum = vf_splat(0);
    tier->unit = unit;
    for (size_t g = 0; g < count; g++) {
        tier->multiples[g] = nearest_multiple(tier, wanted[g] * inverse);
        const vf miss = vf_fma(tier->multiples[g], unit, -wanted[g]);
        sum = vf_fma(miss, miss, sum);
    }
    return sum;
}

static inline vf storable_unit(vf unit) {
    const vf magnitude = vf_storable_scale(vf_abs(unit), 0);
    return vf_if_less(unit, vf_splat(0), -magnitude, magnitude);
}

/* The widest group gets the furthest multiple, or one of the next few if that brings the others
 * nearer to theirs. */
static inline void fit_tier(struct tier *tier, const vf *wanted, size_t count, int trials) {
    if (count == 1) {
        tier->unit = vf_round_to_f16(wanted[0]);
        tier->multiples[0] = vf_splat(1);
        return;
    }
    vf widest = vf_splat(0);
    for (size_t g = 0; g < count; g++)
        widest = vf_if_less(vf_abs(widest), vf_abs(wanted[g]), wanted[g], widest);
    const float furthest = tier->lowest < 0 ? tier->lowest : tier->highest;
    vf best = storable_unit(widest / furthest), least = set_unit(tier, best, wanted, count);
    for (int i = 1; i < trials; i++) {
        const vf unit = storable_unit(widest / (furthest - copysignf((float)i, furthest)));
        const vf error = set_unit(tier, unit, wanted, count);
        best = vf_if_less(error, least, unit, best);
        least = vf_min(error, least);
    }
    set_unit(tier, best, wanted, count);
}

static inline struct grid grid_of(const struct choice *choice, vf multiple, vf min) {
    return (struct grid){choice->scales.unit * multiple, choice->mins.unit * min};
}

/* Makes storable the scales and mins that the groups want. */
static inline void store_grids(const struct blocks *blocks, struct choice *choice, const vf *scales,
                               const vf *mins, int trials) {
    const rq_gguf_type *type = blocks->type;
    /* With a min, no scale is zero: any other has the one value that zero has, and more. */
    choice->scales.lowest = blocks->levels.has_min ? 1 : (float)type->lowest_multiple;
    choice->mins.lowest = 0;
    choice->scales.highest = choice->mins.highest = (float)type->highest_multiple;
    fit_tier(&choice->scales, scales, blocks->group_count, trials);
    fit_tier(&choice->mins, mins, blocks->group_count, blocks->levels.has_min ? trials : 1);
    if (blocks->levels.has_min)
        choice->scales.unit = vf_max(vf_splat(RQ_F16_MIN_SUBNORMAL), choice->scales.unit);
}

struct errors {
    vf plain, weighted;
};

static inline struct errors errors_of(const struct levels *levels, const struct group *group,
                                      struct grid grid) {
    const struct ruler ruler = ruler_of(grid);
    struct errors sums = {0};
    for (size_t k = 0; k < group->size; k++) {
        const vf level = level_at(levels, place_of(levels, ruler, group->x[k]));
        const vf miss = vf_fma(level, grid.scale, -grid.min) - group->x[k], square = miss * miss;
        sums.plain += square;
        sums.weighted = vf_fma(square, group->weights[k], sums.weighted);
    }
    return sums;
}

static inline vf error_of(const struct blocks *blocks, const struct choice *choice) {
    vf sum = vf_splat(0);
    for (size_t g = 0; g < blocks->group_count; g++) {
        const struct grid grid =
            grid_of(choice, choice->scales.multiples[g], choice->mins.multiples[g]);
        sum += errors_of(&blocks->levels, &blocks->groups[g], grid).plain;
    }
    return sum;
}

/* Tries the whole numbers on either side of a group's wanted scale and min. Gives the squared error
 * of the best. */
static inline vf settle_group(const struct blocks *blocks, struct choice *choice, size_t g,
                              struct grid wanted) {
    /* Short of a half, since ties round to even, and would pass over an odd number that is exact.
     */
    static const float sides[2] = {-0.499f, 0.499f};
    const struct levels *levels = &blocks->levels;
    const vf ratio = wanted.scale * vf_inverse(choice->scales.unit);
    const vf per_min = vf_inverse(choice->mins.unit);
    vf *multiples = choice->scales.multiples, *mins = choice->mins.multiples;
    struct errors least = {vf_splat(INFINITY), vf_splat(INFINITY)};
    for (int i = 0; i < 2; i++) {
        const vf multiple = nearest_multiple(&choice->scales, ratio + sides[i]);
        /* The middle of the grid stays where it was, unless it grows to many times the size. */
        const vf growth = vf_min(choice->scales.unit * multiple - wanted.scale, wanted.scale);
        const vf min_ratio = (wanted.min + growth * (levels->highest / 2)) * per_min;
        for (int j = 0; j < (levels->has_min ? 2 : 1); j++) {
            const vf min = nearest_multiple(&choice->mins, min_ratio + sides[j]);
            const struct errors errors =
                errors_of(levels, &blocks->groups[g], grid_of(choice, multiple, min));
            multiples[g] = vf_if_less(errors.weighted, least.weighted, multiple, multiples[g]);
            mins[g] = vf_if_less(errors.weighted, least.weighted, min, mins[g]);
            least.plain = vf_if_less(errors.weighted, least.weighted, errors.plain, least.plain);
            least.weighted = vf_min(errors.weighted, least.weighted);
        }
    }
    return least.plain;
}

static inline void span_blocks(const struct blocks *blocks, struct choice *choice) {
    vf scales[MAX_GROUPS], mins[MAX_GROUPS];
    for (size_t g = 0; g < blocks->group_count; g++) {
        const struct grid grid = spanning_grid(&blocks->levels, &blocks->groups[g]);
        scales[g] = grid.scale;
        mins[g] = grid.min;
    }
    store_grids(blocks, choice, scales, mins, 1);
}

/* Gives the squared error. */
static inline vf search_blocks(struct blocks *blocks, struct choice *choice) {
    vf scales[MAX_GROUPS], mins[MAX_GROUPS];
    for (size_t g = 0; g < blocks->group_count; g++) {
        weigh_group(&blocks->groups[g]);
        const struct grid grid = fit_group(blocks->type, &blocks->levels, &blocks->groups[g]);
        scales[g] = grid.scale;
        mins[g] = grid.min;
    }
    store_grids(blocks, choice, scales, mins, UNIT_TRIALS);
    if (blocks->group_count == 1) {
        /* The extremes have tried the nearest f16, which for a subnormal may clip, or be zero. */
        choice->scales.unit = storable_unit(scales[0]);
        return error_of(blocks, choice);
    }
    vf error = vf_splat(0);
    for (size_t g = 0; g < blocks->group_count; g++)
        error += settle_group(blocks, choice, g, (struct grid){scales[g], mins[g]});
    return error;
}

static inline void take_if_less(vf a, vf b, struct tier *to, const struct tier *from,
                                size_t count) {
    to->unit = vf_if_less(a, b, from->unit, to->unit);
    for (size_t g = 0; g < count; g++)
        to->multiples[g] = vf_if_less(a, b, from->multiples[g], to->multiples[g]);
}

/* The search must beat the extremes. Neither clamps d or dmin to f16's range, so values that are
 * too large decode to no number, and are never clipped. */
static inline void fit_blocks(struct blocks *blocks, rq_method method, struct choice *choice) {
    const size_t count = blocks->group_count;
    for (size_t g = 0; g < count; g++)
        open_group(&blocks->groups[g], blocks->type, blocks->x + g * blocks->type->lattice.group);
    span_blocks(blocks, choice);
    if (method == RQ_RTN)
        return;
    struct choice found;
    const vf error = search_blocks(blocks, &found), plain_error = error_of(blocks, choice);
    take_if_less(error, plain_error, &choice->scales, &found.scales, count);
    take_if_less(error, plain_error, &choice->mins, &found.mins, count);
}
