/* What a codec provides so that it can be calibrated. The solver says which values it wants and how
 * much each column matters, and feeds the errors forward. It never sees a scale or a code. */
#pragma once

#include "base/dense.h"
#include "quant/band.h"

enum { RQ_ROW_BLOCK = 256 };

/* One column of a row block. Rows are independent, so they lie side by side: every loop runs across
 * them, and every product is a GEMM. Lanes past the last row hold zeros. */
typedef float rq_lanes[RQ_ROW_BLOCK];

static inline rq_dense rq_dense_of_lanes(const rq_lanes *columns, size_t count) {
    return rq_dense_of(columns[0], count, RQ_ROW_BLOCK);
}

/* Up to RQ_ROW_BLOCK rows of a matrix while they are being rounded. */
typedef struct rq_row_block {
    rq_band band;              /* which receives them */
    size_t group;              /* the lattice's, or else the whole row */
    const rq_algebra *algebra; /* on the host */
    rq_isa isa;

    /* The rounder's own. */
    float *rows;      /* [rows, cols], which start as the values that are wanted */
    rq_lanes *codes;  /* by column */
    rq_lanes *scales; /* `scales_per_group` for each group in turn */
    void *workspace;  /* of `workspace_bytes`, which start as zeros */
} rq_row_block;

/* The loss e·H·eᵀ as some consecutive columns see it, the others staying as they are. */
typedef struct rq_local_loss {
    size_t first, count;
    rq_dense hessian; /* their square of H */
    rq_lanes *errors; /* e: what their codes stand for, less what is wanted */
    rq_lanes *slopes; /* H·e over all columns, which is half the gradient */
} rq_local_loss;

typedef struct rq_rounder {
    /* With 0, a row's scales are all fitted first, and its columns are then rounded in any order.
     * Otherwise the solver finishes one block of so many columns before the next, and has each
     * fitted as it gets there, to values that make up for the errors so far. */
    size_t fit_cols;
    /* How many columns are rounded together: 1 unless a code stands for several. It divides the
     * number above, and both divide every width that the codec takes. */
    size_t round_cols;
    size_t scales_per_group;
    bool ignores_weights; /* `fit` goes by the block's `rows` alone */

    size_t (*workspace_bytes)(rq_encoding encoding); /* NULL for none */
    /* The largest magnitude that its scales reach. */
    float (*largest)(rq_encoding encoding);
    /* Chooses the scales of `count` columns from `first`, so that Σ weight · error² is small. Both
     * arrays start at that column. */
    void (*fit)(const rq_row_block *block, size_t first, size_t count, const rq_lanes *values,
                const float *weights);
    /* Chooses the codes of `round_cols` columns from `first`, and replaces `values` with what they
     * stand for. A column may be rounded again. */
    void (*round)(const rq_row_block *block, size_t first, rq_lanes *values);
    /* NULL, or lowers the loss by moving the scales under their codes, and updates the errors and
     * the slopes. It gets one block of `fit_cols`, or else one group of at most 128. */
    void (*refit)(const rq_row_block *block, const rq_local_loss *loss);
    /* Writes the scales and the codes to the band. */
    void (*store)(const rq_row_block *block);
} rq_rounder;

/* Rows that are being rounded to evenly spaced grids, in a device's memory. Every array is by
 * column, with the rows side by side, and has the stride of `target`. */
typedef struct rq_grid_rows {
    rq_dense target; /* [cols, rows] */
    float *errors;   /* what the codes stand for, less the target */
    float *codes;    /* from 0 to `top` */
    float *scales;   /* each group's scale, and then its lowest value */
    size_t group;
    float top;
    unsigned spared_digits; /* as in the codec */
} rq_grid_rows;

/* The solver's work on each row alone, for a device. A `corner` is the square of H or of its factor
 * that belongs to the columns in hand, and arrays without a size have a line for each of them. */
typedef struct rq_grid_kernels {
    /* Adds share · moves to the target, wherever that stays within `largest`. */
    void (*move)(void *device, rq_grid_rows rows, const float *moves, float share, float largest);
    /* Fits every grid, with an offset. A column's error weighs the square of its pivot. */
    void (*fit)(void *device, rq_grid_rows rows, const float *pivots);
    /* Rounds `columns` from the last down, each to cancel its term, which becomes its error.
     * Without `has_terms`, they start as zeros. */
    void (*feed)(void *device, rq_grid_rows rows, const uint32_t *columns, rq_dense corner,
                 float *terms, bool has_terms);
    /* As a rounder's, for the group from column `first`. `pulled` is corner · codes. */
    void (*refit)(void *device, rq_grid_rows rows, size_t first, rq_dense corner,
                  const float *pulled, float *slopes);
    /* Takes each column from `first` in turn to its best code, and gives its error's change. */
    void (*descend)(void *device, rq_grid_rows rows, size_t first, rq_dense corner,
                    const float *slopes, float *changes);
} rq_grid_kernels;
