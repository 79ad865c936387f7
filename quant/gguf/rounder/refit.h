/* Fits both levels of a block's scales again, once every column has a code. A move is kept only
 * where the full loss falls. */
#pragma once

#include "quant/gguf/rounder/search.h"

/* One block of LANES rows. */
struct refitting {
    const rq_gguf_type *type;
    struct levels levels;
    rq_dense hessian;
    rq_gguf_lanes *lanes;
    size_t row;
    vf codes[RQ_GGUF_MAX_BLOCK], errors[RQ_GGUF_MAX_BLOCK], slopes[RQ_GGUF_MAX_BLOCK];
};

/* Searches the group's grids for the values that each column would take if it alone could move. */
static inline void regrid(struct refitting *self, size_t first) {
    const size_t size = self->type->lattice.group;
    const rq_dense square = rq_dense_part(self->hessian, first, first, size, size);
    rq_gguf_lanes *lanes = self->lanes + first / size;
    const struct grid old = load_grid(lanes, self->row), units = load_units(lanes, self->row);
    vf *codes = self->codes + first, *slopes = self->slopes + first;
    vf wanted[MAX_GROUP], levels[MAX_GROUP], changes[MAX_GROUP], pulls[MAX_GROUP];
    float weights[MAX_GROUP];
    normalize(weights, square.values, square.stride + 1, size);
    for (size_t k = 0; k < size; k++)
        wanted[k] = value_of(old, codes[k]) - slopes[k] / square.values[k * (square.stride + 1)];

    const struct group group = group_of(self->type, &self->levels, wanted, weights);
    const struct grid grid = search(&group, units).grid;
    for (size_t k = 0; k < size; k++) {
        levels[k] = level_for(&self->levels, grid, wanted[k]);
        changes[k] = value_of(grid, levels[k]) - value_of(old, codes[k]);
        pulls[k] = 2 * slopes[k];
    }
    add_product(pulls, square, changes);

    const vf rise = dot(changes, pulls, size), zero = vf_splat(0);
    store_grid(self->type, lanes, self->row, grid_if_less(rise, zero, grid, old), units);
    for (size_t k = 0; k < size; k++) {
        codes[k] = vf_if_less(rise, zero, levels[k], codes[k]);
        changes[k] = vf_if_less(rise, zero, changes[k], zero);
        self->errors[first + k] += changes[k];
    }
    add_product(self->slopes, rq_dense_part(self->hessian, 0, first, self->hessian.rows, size),
                changes);
}

/* How the block's values and slopes follow d, or dmin. */
struct direction {
    vf values[RQ_GGUF_MAX_BLOCK], slopes[RQ_GGUF_MAX_BLOCK];
};

static inline struct grid multiples_of(const struct refitting *self, size_t group) {
    const struct grid grid = load_grid(self->lanes + group, self->row);
    const struct grid units = load_units(self->lanes, self->row);
    return (struct grid){vf_round(grid.scale * vf_inverse(units.scale)),
                         vf_round(grid.min * vf_inverse(units.min))};
}

/* The loss is quadratic in d and dmin. */
static inline struct grid best_units(const struct refitting *self, const struct direction *a,
                                     const struct direction *b) {
    const size_t count = self->hessian.rows;
    const vf aa = dot(a->values, a->slopes, count), ab = dot(a->values, b->slopes, count);
    const vf bb = dot(b->values, b->slopes, count), as = dot(a->values, self->slopes, count);
    const vf bs = dot(b->values, self->slopes, count), along = ab * vf_inverse(bb);

    const struct grid old = load_units(self->lanes, self->row);
    const vf d = nearest_f16(old.scale - (as - along * bs) / (aa - along * ab)), u = d - old.scale;
    const vf dmin = nearest_f16(old.min - bs * vf_inverse(bb) - along * u), v = dmin - old.min;
    const vf rise = u * (u * aa + 2 * (v * ab + as)) + v * (v * bb + 2 * bs);
    /* Where one column outweighs the rest, the sums cancel, and can ask for anything. */
    const struct grid modest =
        grid_if_less(vf_abs(u), vf_abs(old.scale) / 8, (struct grid){d, dmin}, old);
    return grid_if_less(rise, vf_splat(0), modest, old);
}

static inline void rescale(struct refitting *self) {
    const size_t count = self->hessian.rows, size = self->type->lattice.group;
    struct direction a = {0}, b = {0};
    struct grid multiples[RQ_GGUF_MAX_BLOCK / RQ_GGUF_MIN_GROUP];
    for (size_t g = 0, k = 0; k < count; g++)
        for (multiples[g] = multiples_of(self, g); k < (g + 1) * size; k++) {
            a.values[k] = self->codes[k] * multiples[g].scale;
            b.values[k] = -multiples[g].min;
        }
    add_product(a.slopes, self->hessian, a.values);
    if (self->levels.has_min)
        add_product(b.slopes, self->hessian, b.values);

    const struct grid old = load_units(self->lanes, self->row), units = best_units(self, &a, &b);
    const vf u = units.scale - old.scale, v = units.min - old.min;
    for (size_t k = 0; k < count; k++) {
        self->errors[k] += u * a.values[k] + v * b.values[k];
        self->slopes[k] += u * a.slopes[k] + v * b.slopes[k];
    }
    for (size_t g = 0; g * size < count; g++)
        store_grid(self->type, self->lanes + g, self->row,
                   (struct grid){units.scale * multiples[g].scale, units.min * multiples[g].min},
                   units);
}

static inline void refit(const rq_row_block *block, const rq_local_loss *loss) {
    struct refitting self;
    self.type = block->band.encoding.codec->gguf;
    self.levels = levels_of(self.type);
    self.hessian = loss->hessian;
    self.lanes = rq_gguf_lanes_at(block, loss->first);
    rq_lanes *codes = block->codes + loss->first;
    for (self.row = 0; self.row < block->band.rows; self.row += LANES) {
        for (size_t k = 0; k < loss->count; k++) {
            self.codes[k] = vf_load(codes[k] + self.row);
            self.errors[k] = vf_load(loss->errors[k] + self.row);
            self.slopes[k] = vf_load(loss->slopes[k] + self.row);
        }
        for (size_t first = 0; first < loss->count; first += block->group)
            regrid(&self, first);
        rescale(&self);
        for (size_t k = 0; k < loss->count; k++) {
            vf_store(codes[k] + self.row, self.codes[k]);
            vf_store(loss->errors[k] + self.row, self.errors[k]);
            vf_store(loss->slopes[k] + self.row, self.slopes[k]);
        }
    }
}
