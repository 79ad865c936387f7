/* Fits a block's two levels of scales, and rounds a column to them. */
#pragma once

#include "quant/gguf/rounder/search.h"

enum { MAX_GROUPS = RQ_GGUF_MAX_BLOCK / RQ_GGUF_MIN_GROUP };

/* The scale and the min that the block's widest groups would take from their extremes. */
static inline struct grid widest_grid(const struct group *groups, size_t count) {
    struct grid widest = {vf_splat(0), vf_splat(0)};
    for (const struct group *group = groups; group < groups + count; group++) {
        const struct levels *levels = group->levels;
        const vf peak = vf_if_less(group->high, -group->low, group->low, group->high);
        const vf scale =
            levels->has_min ? (group->high - group->low) / levels->highest : peak / levels->lowest;
        widest.scale = vf_if_less(vf_abs(widest.scale), vf_abs(scale), scale, widest.scale);
        widest.min = levels->has_min ? vf_max(widest.min, -group->low) : widest.min;
    }
    return widest;
}

/* A subnormal is rounded away from zero, since it has too few digits to clip with. */
static inline vf unit_near(vf x) {
    const vf size = nearest_f16(vf_abs(x) + RQ_F16_MIN_SUBNORMAL / 2);
    return vf_if_less(x, vf_splat(0), -size, size);
}

/* Each choice of d and dmin gives every group other grids to find its luck among. */
static inline void fit_rows(const rq_row_block *block, size_t first, size_t row,
                            const struct group *groups, size_t count) {
    static const float stretches[][2] = {{1.03f, 1.1f}, {0.97f, 1.03f}, {1.1f, 0.97f}};
    const rq_gguf_type *type = block->band.encoding.codec->gguf;
    const struct grid widest = widest_grid(groups, count);
    const float top =
        (float)(type->lowest_multiple ? type->lowest_multiple
                                      : (int)rq_max((size_t)type->highest_multiple, 1));
    rq_gguf_lanes *lanes = rq_gguf_lanes_at(block, first);
    struct grid best[MAX_GROUPS] = {0}, best_units = {0};
    vf least = vf_splat(INFINITY);
    for (size_t i = 0; i < (count > 1 ? RQ_COUNT(stretches) : 1); i++) {
        const struct grid units = {unit_near(widest.scale * (stretches[i][0] / top)),
                                   unit_near(widest.min * (stretches[i][1] / top))};
        struct trial trials[MAX_GROUPS];
        vf loss = vf_splat(0);
        for (size_t g = 0; g < count; g++) {
            trials[g] = search(&groups[g], units);
            loss += trials[g].loss;
        }
        for (size_t g = 0; g < count; g++)
            best[g] = grid_if_less(loss, least, trials[g].grid, best[g]);
        best_units = grid_if_less(loss, least, units, best_units);
        least = vf_min(loss, least);
    }
    for (size_t g = 0; g < count; g++)
        store_grid(type, lanes + g, row, best[g], best_units);
}

static inline void fit(const rq_row_block *block, size_t first, size_t count,
                       const rq_lanes *values, const float *weights) {
    const rq_gguf_type *type = block->band.encoding.codec->gguf;
    const struct levels levels = levels_of(type);
    float shares[RQ_GGUF_MAX_BLOCK];
    normalize(shares, weights, 1, count);
    for (size_t row = 0; row < block->band.rows; row += LANES) {
        vf x[RQ_GGUF_MAX_BLOCK];
        struct group groups[MAX_GROUPS];
        size_t group_count = 0;
        for (size_t k = 0; k < count; k++)
            x[k] = vf_load(values[k] + row);
        for (size_t k = 0; k < count; k += block->group)
            groups[group_count++] = group_of(type, &levels, x + k, shares + k);
        fit_rows(block, first, row, groups, group_count);
    }
}

static inline void round_column(const rq_row_block *block, size_t col, rq_lanes *values) {
    const struct levels levels = levels_of(block->band.encoding.codec->gguf);
    const rq_gguf_lanes *lanes = rq_gguf_lanes_at(block, col);
    for (size_t row = 0; row < block->band.rows; row += LANES) {
        const struct grid grid = load_grid(lanes, row);
        const vf level = level_for(&levels, grid, vf_load(*values + row));
        vf_store(block->codes[col] + row, level);
        vf_store(*values + row, value_of(grid, level));
    }
}
