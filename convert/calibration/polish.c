/* Descent on the full loss, a block of columns at a time, once every column has a code. */
#include "convert/calibration/sheet.h"
#include "quant/codec.h"

struct block {
    size_t first, size, group;
    const float *gram;               /* at the block's corner of H */
    rq_lanes slopes[RQ_SHEET_BLOCK]; /* H times the errors: half the loss's gradient */
};

static void take_errors(const rq_sheet *sheet, size_t first, size_t end) {
    for (size_t k = first; k < end; k++) {
        const float *scale = sheet->scale[k / sheet->group],
                    *lowest = sheet->lowest[k / sheet->group];
        for (size_t r = 0; r < RQ_SHEET_ROWS; r++)
            sheet->work[k][r] = sheet->codes[k][r] * scale[r] + lowest[r] - sheet->target[k][r];
    }
}

static void times_gram(const rq_sheet *sheet, const float *gram, size_t rows, size_t inner,
                       const rq_lanes *columns, rq_lanes *result) {
    rq_gemm(rq_dense_of_lanes(result, rows), 1,
            rq_dense_part(rq_dense_of(gram, rows, sheet->cols), 0, 0, rows, inner),
            rq_dense_of_lanes(columns, inner), false);
}

/* The loss is quadratic in a grid's scale and offset. A move is kept only if it still pays once
 * both are rounded to f16. */
static void refit_grid(const rq_sheet *sheet, struct block *block) {
    const rq_lanes *codes = sheet->codes + block->first;
    rq_lanes pulled[RQ_SHEET_BLOCK], qq = {0}, q1 = {0}, qs = {0}, s1 = {0}, by, shift;
    float sums[RQ_SHEET_BLOCK], total = 0;
    times_gram(sheet, block->gram, block->size, block->size, codes, pulled);
    for (size_t k = 0; k < block->size; k++) {
        sums[k] = 0;
        for (size_t j = 0; j < block->size; j++)
            sums[k] += block->gram[k * sheet->cols + j];
        total += sums[k];
        for (size_t r = 0; r < RQ_SHEET_ROWS; r++) {
            qq[r] += codes[k][r] * pulled[k][r];
            q1[r] += pulled[k][r];
            qs[r] += codes[k][r] * block->slopes[k][r];
            s1[r] += block->slopes[k][r];
        }
    }
    float *scale = sheet->scale[block->group], *lowest = sheet->lowest[block->group];
    for (size_t r = 0; r < RQ_SHEET_ROWS; r++) {
        const float mean = q1[r] / total;
        const float fitted = scale[r] - (qs[r] - mean * s1[r]) / (qq[r] - mean * q1[r]);
        const float a = rq_round_to_f16(fitted) - scale[r];
        const float b = rq_round_to_f16(lowest[r] - s1[r] / total - mean * a) - lowest[r];
        const bool pays =
            fabsf(a) < scale[r] / 2 &&
            a * (a * qq[r] + 2 * (b * q1[r] + qs[r])) + b * (b * total + 2 * s1[r]) < 0;
        scale[r] = rq_round_to_f16(scale[r] + (by[r] = pays ? a : 0));
        lowest[r] = rq_round_to_f16(lowest[r] + (shift[r] = pays ? b : 0));
    }
    for (size_t k = 0; k < block->size; k++)
        for (size_t r = 0; r < RQ_SHEET_ROWS; r++)
            block->slopes[k][r] += by[r] * pulled[k][r] + shift[r] * sums[k];
}

static void refit_codes(const rq_sheet *sheet, struct block *block) {
    const float *scale = sheet->scale[block->group], top = sheet->top;
    for (size_t k = 0; k < block->size; k++) {
        const float *row = block->gram + k * sheet->cols, energy = row[k];
        float *codes = sheet->codes[block->first + k];
        rq_lanes changes;
        for (size_t r = 0; r < RQ_SHEET_ROWS; r++) {
            const float code =
                rq_sheet_code(codes[r] - block->slopes[k][r] / (energy * scale[r]), top);
            changes[r] = (code - codes[r]) * scale[r];
            codes[r] = code;
        }
        for (size_t j = k + 1; j < block->size; j++)
            for (size_t r = 0; r < RQ_SHEET_ROWS; r++)
                block->slopes[j][r] += row[j] * changes[r];
    }
}

void rq_sheet_polish(const rq_sheet *sheet) {
    const size_t cols = sheet->cols, step = rq_min(sheet->group, RQ_SHEET_BLOCK);
    struct block block;
    take_errors(sheet, 0, cols);
    for (block.first = 0; block.first < cols; block.first += step) {
        const float *rows = sheet->moments->gram + block.first * cols;
        block.size = rq_min(step, cols - block.first);
        block.group = block.first / sheet->group;
        block.gram = rows + block.first;
        times_gram(sheet, rows, block.size, cols, sheet->work, block.slopes);
        if (sheet->has_offset)
            refit_grid(sheet, &block);
        refit_codes(sheet, &block);
        take_errors(sheet, block.first, block.first + block.size);
    }
}
