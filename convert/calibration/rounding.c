/* Choosing grids, and rounding onto them with error feedback (GPTQ with static groups). */
#include "convert/calibration/sheet.h"
#include "quant/codec.h"

enum { FEEDBACK_BLOCK = 32 };

static void weigh_error(const rq_sheet *sheet, const rq_lanes *target, const float *costs,
                        size_t size, const float *scale, const float *lowest,
                        float *restrict sums) {
    const float top = sheet->top;
    rq_lanes inverse;
    for (size_t r = 0; r < RQ_SHEET_ROWS; r++) {
        inverse[r] = rq_inverse(scale[r]);
        sums[r] = 0;
    }
    for (size_t k = 0; k < size; k++)
        for (size_t r = 0; r < RQ_SHEET_ROWS; r++) {
            const float x = target[k][r] - lowest[r];
            const float miss = rq_sheet_code(x * inverse[r], top) * scale[r] - x;
            sums[r] += costs[k] * miss * miss;
        }
}

static void fit_group(const rq_sheet *sheet, size_t group, const float *costs) {
    /* How far each end moves in, in steps. */
    static const float moves[] = {0, 0.25f, 0.5f, 0.8f, 1.2f};
    const size_t first = group * sheet->group, size = rq_min(sheet->group, sheet->cols - first);
    const rq_lanes *target = sheet->target + first;
    rq_lanes low, high, least, scale, lowest, errors;
    for (size_t r = 0; r < RQ_SHEET_ROWS; r++) {
        low[r] = least[r] = INFINITY;
        high[r] = -INFINITY;
    }
    for (size_t k = 0; k < size; k++)
        for (size_t r = 0; r < RQ_SHEET_ROWS; r++) {
            low[r] = target[k][r] < low[r] ? target[k][r] : low[r];
            high[r] = target[k][r] > high[r] ? target[k][r] : high[r];
        }
    for (size_t trial = 0; trial < RQ_COUNT(moves) * RQ_COUNT(moves); trial++) {
        const float below = moves[trial % RQ_COUNT(moves)], above = moves[trial / RQ_COUNT(moves)];
        for (size_t r = 0; r < RQ_SHEET_ROWS; r++) {
            scale[r] = (high[r] - low[r]) / (sheet->top + below + above);
            lowest[r] = low[r] + below * scale[r];
        }
        weigh_error(sheet, target, costs + first, size, scale, lowest, errors);
        for (size_t r = 0; r < RQ_SHEET_ROWS; r++)
            if (errors[r] < least[r]) {
                least[r] = errors[r];
                sheet->scale[group][r] = scale[r];
                sheet->lowest[group][r] = lowest[r];
            }
    }
    for (size_t r = 0; r < RQ_SHEET_ROWS; r++) {
        sheet->scale[group][r] = rq_storable_scale(sheet->scale[group][r]);
        sheet->lowest[group][r] = rq_round_to_f16(sheet->lowest[group][r]);
    }
}

void rq_sheet_fit(const rq_sheet *sheet) {
    /* What is left of a column's energy once later columns have made up for its error. */
    const rq_moments *moments = sheet->moments;
    float *costs = (float *)sheet->work;
    for (size_t i = 0; i < sheet->cols; i++) {
        const float pivot = moments->factor[i * (sheet->cols + 1)];
        costs[moments->order[i]] = pivot * pivot;
    }
    for (size_t group = 0; group < rq_ceil_div(sheet->cols, sheet->group); group++)
        fit_group(sheet, group, costs);
}

/* The loss is |Lᵀ·e|², and its i-th term holds only the errors from i on. So going down, each
 * column is rounded to cancel its own term. `work` holds that term so far, and then the error. */
void rq_sheet_round(const rq_sheet *sheet) {
    const size_t cols = sheet->cols;
    const float *factor = sheet->moments->factor, top = sheet->top;
    rq_lanes *work = sheet->work;
    for (size_t end = cols, first; end; end = first) {
        first = end - rq_min(end, FEEDBACK_BLOCK);
        memset(work + first, 0, (end - first) * sizeof *work);
        if (end < cols)
            rq_gemm(rq_dense_of_lanes(work + first, end - first), 1,
                    rq_transposed(rq_dense_part(rq_dense_of(factor, cols, cols), end, first,
                                                cols - end, end - first)),
                    rq_dense_of_lanes(work + end, cols - end), false);
        for (size_t i = end; i-- > first;) {
            const size_t col = sheet->moments->order[i], group = col / sheet->group;
            const float *scale = sheet->scale[group], *lowest = sheet->lowest[group];
            const float *target = sheet->target[col], *row = factor + i * cols, gain = 1 / row[i];
            rq_lanes codes, errors;
            for (size_t r = 0; r < RQ_SHEET_ROWS; r++) {
                codes[r] =
                    rq_sheet_code((target[r] + work[i][r] * gain - lowest[r]) / scale[r], top);
                errors[r] = target[r] - (codes[r] * scale[r] + lowest[r]);
            }
            memcpy(sheet->codes[col], codes, sizeof codes);
            memcpy(work[i], errors, sizeof errors);
            for (size_t j = first; j < i; j++)
                for (size_t r = 0; r < RQ_SHEET_ROWS; r++)
                    work[j][r] += row[j] * errors[r];
        }
    }
}
