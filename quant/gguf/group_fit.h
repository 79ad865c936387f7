/* Fits one group's grid in floats, as though any scale and min could be stored. Each lane has a
 * group of its own, and adds it up in order, so that every instruction set gives the same bits. */
#pragma once

#include "quant/gguf/ruler.h"

enum { MAX_GROUP = 32 };

struct group {
    const vf *x;
    size_t size;
    vf low, high; /* what the grid must reach */
    vf weights[MAX_GROUP];
};

/* A K-quant's min cannot be negative, so its grid reaches down to zero at least. */
static inline float least_min(const rq_gguf_type *type) {
    return type->highest_multiple ? 0 : -INFINITY;
}

static inline void open_group(struct group *group, const rq_gguf_type *type, const vf *x) {
    vf low = vf_splat(-least_min(type)), high = vf_splat(-INFINITY);
    for (size_t k = 0; k < type->lattice.group; k++) {
        low = vf_min(x[k], low);
        high = vf_max(x[k], high);
    }
    group->x = x;
    group->size = type->lattice.group;
    group->low = low;
    group->high = high;
}

/* A large weight tends to matter more than its error says, and plain least squares would clip it
 * and shrink the rest. So the peak's error counts three times as much as that of a zero. */
static inline void weigh_group(struct group *group) {
    const vf per_peak = vf_inverse(vf_max(-group->low, group->high));
    for (size_t k = 0; k < group->size; k++) {
        const vf share = group->x[k] * per_peak;
        group->weights[k] = vf_fma(share * share, vf_splat(2), vf_splat(1));
    }
}

/* The value of the largest magnitude. */
static inline vf peak_of(const struct group *group) {
    return vf_if_less(group->high, -group->low, group->low, group->high);
}

/* The extremes go to the ends. Signed levels reach further down than up, so the peak goes to the
 * lowest, whatever sign that gives the scale. */
static inline struct grid spanning_grid(const struct levels *levels, const struct group *group) {
    if (levels->has_min)
        return (struct grid){(group->high - group->low) / levels->highest, -group->low};
    return (struct grid){peak_of(group) / levels->lowest, vf_splat(0)};
}

struct fit {
    const struct levels *levels;
    const struct group *group;
    vf y[MAX_GROUP]; /* with a min, the values less the lowest, so that the sums do not cancel */
    vf sum_w, sum_y; /* of the weights, and of y with them */
    vf least_min;
    struct grid best;
    vf best_merit; /* how much of the weighted sum of squares it explains */
};

/* Takes the levels that `start` gives, and keeps their least-squares grid if it is the best yet. */
static inline void try_grid(struct fit *fit, struct grid start) {
    const struct levels *levels = fit->levels;
    const struct ruler ruler = ruler_of(start);
    vf sum_q = vf_splat(0), sum_qq = sum_q, sum_qy = sum_q;
    for (size_t k = 0; k < fit->group->size; k++) {
        const vf q = level_at(levels, place_of(levels, ruler, fit->y[k]));
        const vf weighted = q * fit->group->weights[k];
        if (levels->has_min)
            sum_q += weighted;
        sum_qq = vf_fma(weighted, q, sum_qq);
        sum_qy = vf_fma(weighted, fit->y[k], sum_qy);
    }
    vf min = vf_splat(0);
    if (levels->has_min) /* NaN where all levels are equal, which then takes the bound */
        min = vf_max((sum_q * sum_qy - sum_qq * fit->sum_y) / (fit->sum_w * sum_qq - sum_q * sum_q),
                     fit->least_min);
    const vf moment = sum_qy + min * sum_q, scale = moment / sum_qq;
    const vf merit = scale * moment - min * (2 * fit->sum_y + min * fit->sum_w);
    fit->best = grid_if_less(fit->best_merit, merit, (struct grid){scale, min}, fit->best);
    fit->best_merit = vf_max(merit, fit->best_merit);
}

/* Each pair says by how many steps the lowest and the highest value lie beyond the grid's ends. */
static inline void try_ranges(struct fit *fit) {
    static const float beyond[][2] = {{0, 0},   {0.5f, -0.25f},  {0, 0.5f}, {0, -1},   {0.5f, 0.5f},
                                      {-1, -1}, {-0.25f, 0.25f}, {-1, 0},   {0.25f, 0}};
    const vf range = fit->group->high - fit->group->low;
    for (size_t i = 0; i < RQ_COUNT(beyond); i++) {
        const vf scale = range / (fit->levels->highest + beyond[i][0] + beyond[i][1]);
        try_grid(fit, (struct grid){scale, scale * -beyond[i][0]});
    }
}

/* Each number says how far above the lowest level the peak is put. With few levels, it pays to clip
 * the peak. With many, a wider grid costs little, and the other values may lie closer to it. A
 * codebook is uneven, so the peak also tries its other end. */
static inline void try_peaks(struct fit *fit) {
    struct trials {
        size_t count;
        float above[8];
    };
    static const struct trials few = {6, {0, -0.5f, 1, 0.25f, -0.75f, 2}};
    static const struct trials many = {8, {0, 1, 2, 3, 4, 5, 6, -0.5f}};
    static const struct trials uneven = {6, {0, -13, -6, 7, 19, 240}};
    const struct levels *levels = fit->levels;
    const struct trials *trials = levels->has_codebook  ? &uneven
                                  : levels->highest < 8 ? &few
                                                        : &many;
    const vf peak = peak_of(fit->group);
    for (size_t i = 0; i < trials->count; i++)
        try_grid(fit, (struct grid){peak / (levels->lowest + trials->above[i]), vf_splat(0)});
}

static inline struct grid fit_group(const rq_gguf_type *type, const struct levels *levels,
                                    const struct group *group) {
    const vf origin = levels->has_min ? group->low : vf_splat(0);
    struct fit fit;
    fit.levels = levels;
    fit.group = group;
    fit.sum_w = fit.sum_y = fit.best_merit = vf_splat(0);
    fit.least_min = least_min(type) + origin;
    fit.best = (struct grid){spanning_grid(levels, group).scale, vf_splat(0)};
    for (size_t k = 0; k < group->size; k++) {
        fit.y[k] = group->x[k] - origin;
        fit.sum_w += group->weights[k];
        fit.sum_y = vf_fma(group->weights[k], fit.y[k], fit.sum_y);
    }
    if (levels->has_min)
        try_ranges(&fit);
    else
        try_peaks(&fit);
    return (struct grid){fit.best.scale, fit.best.min - origin};
}
