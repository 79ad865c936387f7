#include "verify/trial.h"

bool rq_trial_read(rq_trial_rows *sample, const rq_tensor *tensor, size_t rows, rq_arena *arena,
                   rq_error *error) {
    const size_t cols = rq_tensor_cols(tensor), all = rq_shape_count(&tensor->shape) / cols;
    rows = rq_min(rows, all);
    *sample =
        (rq_trial_rows){rows, cols, rq_arena_buffer(arena, rows * cols, sizeof(float), error)};
    bool ok = sample->values;
    for (size_t i = 0; ok && i < rows; i++)
        ok = rq_tensor_read(tensor, rq_share(all, i, rows), 1, sample->values + i * cols, error);
    return ok;
}

bool rq_trial_encode(const rq_trial_rows *sample, rq_encoding encoding, rq_method method,
                     rq_stats *stats, rq_error *error) {
    rq_arena arena = {0};
    rq_band band = {encoding, 0, sample->rows, sample->cols, {0}};
    void *memory = rq_arena_buffer(&arena, 1, rq_band_bytes(&band), error);
    float *decoded = rq_arena_buffer(&arena, band.rows * band.cols, sizeof(float), error);
    const bool ok = memory && decoded;
    *stats = (rq_stats){0};
    if (ok) {
        const rq_isa isa = rq_isa_best();
        rq_band_place(&band, memory);
        rq_encode(&band, sample->values, method, isa);
        rq_decode(&band, decoded, isa);
        rq_measure(stats, sample->values, decoded, band.rows, band.cols, isa);
    }
    rq_arena_free(&arena);
    return ok;
}
