/* Rounds values to a GGUF type's levels. */
#pragma once

#include "quant/gguf/gguf.h"
#include "quant/grid/simd/scale.h"

/* A value is level · scale − min. */
struct grid {
    vf scale, min;
};

static inline struct grid grid_if_less(vf a, vf b, struct grid then, struct grid otherwise) {
    return (struct grid){vf_if_less(a, b, then.scale, otherwise.scale),
                         vf_if_less(a, b, then.min, otherwise.min)};
}

/* What the inner loops need of a type's row. */
struct levels {
    float lowest, highest;
    bool has_min, has_codebook;
    float codebook[16];
};

static inline struct levels levels_of(const rq_gguf_type *type) {
    struct levels levels = {
        .lowest = (float)rq_gguf_level(type, 0),
        .highest = (float)rq_gguf_level(type, (int)type->levels - 1),
        .has_min = type->lattice.anchor == RQ_OFFSET,
        .has_codebook = type->codebook,
    };
    for (size_t code = 0; type->codebook && code < RQ_COUNT(levels.codebook); code++)
        levels.codebook[code] = type->codebook[code];
    return levels;
}

/* Takes a value to its place among the levels with one FMA. */
struct ruler {
    vf inverse, shift;
};

static inline struct ruler ruler_of(struct grid grid) {
    const vf inverse = vf_inverse(grid.scale);
    return (struct ruler){inverse, grid.min * inverse};
}

static inline vf place_of(const struct levels *levels, struct ruler ruler, vf x) {
    return vf_clamp(vf_fma(x, ruler.inverse, ruler.shift), levels->lowest, levels->highest);
}

/* IQ4's is the only codebook that is written, and this polynomial inverts it, far more quickly than
 * a search. It puts the boundary between two codes within a thirtieth of a step of their midpoint.
 */
static inline vi codebook_code(vf place) {
    static const float terms[] = {8.4685e-11f, 3.227e-11f, -2.7552e-6f,
                                  -4.758e-6f,  0.085212f,  7.8874f};
    vf code = vf_splat(terms[0]);
    for (size_t i = 1; i < RQ_COUNT(terms); i++)
        code = vf_fma(code, place, vf_splat(terms[i]));
    return vi_round(code);
}

/* From 0. */
static inline vi code_at(const struct levels *levels, vf place) {
    return levels->has_codebook ? codebook_code(place) : vi_round(place) - (int32_t)levels->lowest;
}

static inline vf level_at(const struct levels *levels, vf place) {
    return levels->has_codebook ? vf_look_up(levels->codebook, codebook_code(place))
                                : vf_round(place);
}
