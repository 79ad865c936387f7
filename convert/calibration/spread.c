#include "convert/calibration/spread.h"

#include "base/arith.h"
#include "base/dense.h"

enum { SAMPLED_COLS = 128, ROWS_AT_ONCE = 512 };

bool rq_spread_begin(rq_spread *spread, size_t size, rq_arena *arena, rq_error *error) {
    const size_t sampled = rq_min(size, SAMPLED_COLS), pairs = sampled * sampled;
    *spread = (rq_spread){
        size,
        sampled,
        .columns = rq_arena_alloc(arena, ROWS_AT_ONCE * sampled, sizeof(float), error),
        .gram = rq_arena_alloc(arena, pairs, sizeof(float), error),
        .sums = rq_arena_alloc(arena, pairs, sizeof(double), error),
        .squares = rq_arena_alloc(arena, pairs, sizeof(double), error),
    };
    return spread->columns && spread->gram && spread->sums && spread->squares;
}

void rq_spread_add(rq_spread *spread, const float *inputs, size_t count) {
    const size_t sampled = spread->sampled, step = spread->size / sampled;
    for (size_t first = 0; first < count; first += ROWS_AT_ONCE) {
        const rq_dense rows =
            rq_dense_of(spread->columns, rq_min(ROWS_AT_ONCE, count - first), sampled);
        for (size_t t = 0; t < rows.rows; t++)
            for (size_t k = 0; k < sampled; k++)
                rows.values[t * sampled + k] = inputs[(first + t) * spread->size + k * step];
        rq_gemm(rq_dense_of(spread->gram, sampled, sampled), 1, rq_transposed(rows), rows, first);
    }
    for (size_t i = 0; i < sampled * sampled; i++) {
        spread->sums[i] += spread->gram[i];
        spread->squares[i] += (double)spread->gram[i] * spread->gram[i];
    }
    spread->windows++;
}

double rq_spread_variance(const rq_spread *spread, float floor) {
    const size_t sampled = spread->sampled;
    const double windows = (double)spread->windows;
    if (spread->windows < 2 || sampled < 2)
        return 0;
    double total = 0;
    for (size_t i = 0; i < sampled; i++)
        for (size_t j = 0; j < i; j++) {
            const double sum = spread->sums[i * sampled + j];
            const double variance =
                (windows * spread->squares[i * sampled + j] - sum * sum) / (windows - 1);
            total += variance / ((spread->sums[i * (sampled + 1)] + floor) / 2 *
                                 (spread->sums[j * (sampled + 1)] + floor) / 2);
        }
    return total / ((double)sampled * (double)(sampled - 1) / 2);
}
