/* Finds one group's best grid by trying them. Among so few values, a grid that happens to pass near
 * the weighty ones is far better than its neighbours, so no descent would find it. */
#pragma once

#include "quant/gguf/rounder/rounder.h"
#include "quant/gguf/ruler.h"
#include "quant/lanes.h"

enum { MAX_GROUP = 32 };

/* The same columns of LANES rows. */
struct group {
    const rq_gguf_type *type;
    const struct levels *levels;
    const vf *x;
    const float *weights;
    vf low, high;
};

struct trial {
    struct grid grid;
    vf loss;
};

static inline struct group group_of(const rq_gguf_type *type, const struct levels *levels,
                                    const vf *x, const float *weights) {
    struct group group = {type, levels, x, weights, x[0], x[0]};
    for (size_t k = 1; k < type->lattice.group; k++) {
        group.low = vf_min(group.low, x[k]);
        group.high = vf_max(group.high, x[k]);
    }
    if (type->highest_multiple) /* whose mins have no sign */
        group.low = vf_min(group.low, vf_splat(0));
    return group;
}

static inline void try_grid(const struct group *group, struct grid grid, struct trial *best) {
    const struct levels *levels = group->levels;
    const struct ruler ruler = ruler_of(grid);
    vf sums[2] = {vf_splat(0), vf_splat(0)}; /* two, so that neither waits for the other */
    for (size_t k = 0; k < group->type->lattice.group; k += 2)
        for (size_t i = 0; i < 2; i++) {
            const vf x = group->x[k + i];
            const vf level = level_at(levels, place_of(levels, ruler, x));
            const vf error = vf_fma(level, grid.scale, -grid.min) - x;
            sums[i] = vf_fma(error * group->weights[k + i], error, sums[i]);
        }
    const vf loss = sums[0] + sums[1];
    best->grid = grid_if_less(loss, best->loss, grid, best->grid);
    best->loss = vf_min(loss, best->loss);
}

static inline vf nearest_f16(vf x) {
    return vf_round_to_f16(vf_clamp(x, -RQ_F16_MAX, RQ_F16_MAX));
}

/* So many scales or mins to try, from one value to another. */
struct range {
    vf from, to;
    int count;
};

/* The i-th that the type can store: a multiple of `unit`, or else an f16. Where the range holds too
 * few, it is widened. */
static inline vf storable(const rq_gguf_type *type, struct range range, int i, vf unit) {
    const float last = (float)(range.count - 1), place = (float)i - last / 2;
    const vf middle = (range.from + range.to) / 2, step = vf_abs(range.to - range.from) / last;
    if (!type->highest_multiple)
        return nearest_f16(middle + place * vf_max(step, vf_splat(RQ_F16_MIN_SUBNORMAL)));
    const vf multiple = (middle + place * vf_max(step, vf_abs(unit))) * vf_inverse(unit);
    return unit * vf_round(vf_clamp(multiple, (float)type->lowest_multiple,
                                    (float)type->highest_multiple));
}

/* Grids run from one that clips this many steps off the extremes to one with room to spare. The
 * more levels there are, the less that room costs. */
static const float MOST_CLIPPED = 1.8f, MOST_ROOM_PER_LEVEL = 0.055f;

static inline void try_with_mins(const struct group *group, struct grid units, struct trial *best) {
    enum { SCALES = 8, MINS = 8 };
    const float steps = group->levels->highest, room = MOST_ROOM_PER_LEVEL * steps;
    const vf span = group->high - group->low, middle = (group->high + group->low) / 2;
    const struct range scales = {span / (steps + MOST_CLIPPED), span / (steps - room), SCALES};
    for (int i = 0; i < SCALES; i++) {
        const vf scale = storable(group->type, scales, i, units.scale);
        const vf centred = scale * (steps / 2) - middle;
        const struct range mins = {centred - 0.6f * scale, centred + 0.6f * scale, MINS};
        for (int j = 0; j < MINS; j++)
            try_grid(group, (struct grid){scale, storable(group->type, mins, j, units.min)}, best);
    }
}

/* The levels are lopsided, so each sign of the scale gives other grids. */
static inline void try_both_signs(const struct group *group, struct grid units,
                                  struct trial *best) {
    enum { SCALES = 16 };
    const float lowest = group->levels->lowest, highest = group->levels->highest;
    const float step = (highest - lowest) / (float)(group->type->levels - 1);
    const float clipped = MOST_CLIPPED * step, room = MOST_ROOM_PER_LEVEL * (highest - lowest);
    for (int sign = -1; sign <= 1; sign += 2) {
        const vf low = sign < 0 ? -group->high : group->low;
        const vf high = sign < 0 ? -group->low : group->high;
        const struct range scales = {
            (float)sign * vf_max(low / (lowest - clipped), high / (highest + clipped)),
            (float)sign * vf_max(low / (lowest + room), high / (highest - room)), SCALES};
        for (int i = 0; i < SCALES; i++)
            try_grid(group, (struct grid){.scale = storable(group->type, scales, i, units.scale)},
                     best);
    }
}

/* `units` are the block's d and dmin. They play no part where it is one group. */
static inline struct trial search(const struct group *group, struct grid units) {
    struct trial best = {.loss = vf_splat(INFINITY)};
    (group->levels->has_min ? try_with_mins : try_both_signs)(group, units, &best);
    return best;
}

static inline struct grid load_grid(const rq_gguf_lanes *lanes, size_t row) {
    return (struct grid){vf_load(lanes->scale + row), vf_load(lanes->min + row)};
}

static inline struct grid load_units(const rq_gguf_lanes *lanes, size_t row) {
    return (struct grid){vf_load(lanes->d + row), vf_load(lanes->dmin + row)};
}

static inline void store_grid(const rq_gguf_type *type, rq_gguf_lanes *lanes, size_t row,
                              struct grid grid, struct grid units) {
    vf_store(lanes->scale + row, grid.scale);
    vf_store(lanes->min + row, grid.min);
    vf_store(lanes->d + row, type->highest_multiple ? units.scale : grid.scale);
    vf_store(lanes->dmin + row, type->highest_multiple ? units.min : grid.min);
}

static inline vf level_for(const struct levels *levels, struct grid grid, vf x) {
    return level_at(levels, place_of(levels, ruler_of(grid), x));
}

static inline vf value_of(struct grid grid, vf level) {
    return level * grid.scale - grid.min;
}
