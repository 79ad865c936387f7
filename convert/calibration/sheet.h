/* Rows of a matrix while they are being rounded. Rows are independent, so they lie side by side as
 * lanes: every loop runs across them, and every product is a GEMM. */
#pragma once

#include "base/dense.h"
#include "convert/calibration/moments.h"
#include "quant/carry.h"

enum { RQ_SHEET_ROWS = 128, RQ_SHEET_BLOCK = 128 };

typedef float rq_lanes[RQ_SHEET_ROWS];

typedef struct rq_sheet {
    const rq_moments *moments;
    size_t cols, group;
    float top;       /* codes run from 0 to this, and stand for lowest + code · scale */
    bool has_offset; /* so that a grid may be moved as well as scaled */
    rq_lanes *target, *codes, *work; /* by column */
    rq_lanes *scale, *lowest;        /* by group */
} rq_sheet;

static inline rq_dense rq_dense_of_lanes(const rq_lanes *columns, size_t count) {
    return rq_dense_of(columns[0], count, RQ_SHEET_ROWS);
}

/* Adding and taking away 2^23 rounds, in a way that every compiler vectorizes. NaN becomes 0. */
static inline float rq_sheet_code(float place, float top) {
    place = place > 0 ? place : 0;
    return (place < top ? place : top) + 0x1p23f - 0x1p23f;
}

/* Fits each group's scale and offset, weighing a column by what an error there costs. */
void rq_sheet_fit(const rq_sheet *sheet);
/* Rounds the columns from the most energetic down, each making up for the errors before it. */
void rq_sheet_round(const rq_sheet *sheet);
/* One sweep that refits each group's grid to its codes, and then its codes to all the others. */
void rq_sheet_polish(const rq_sheet *sheet);
