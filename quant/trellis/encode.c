/* Choosing a trellis's scales, and taking its streams through the search: all of a band's at once,
 * or for the solver, one of each row at a time. */
#include "base/random.h"
#include "quant/trellis/rotation.h"
#include "quant/trellis/search.h"

/* Of a column's scale. Both would be a quarter if no error were fed to other columns. */
static const double VARIANCE_POWER = 0.25, ENERGY_POWER = -0.1875;

static double log_scale(const float *energies, const float *variances, size_t col) {
    return (energies ? ENERGY_POWER * log((double)energies[col]) : 0) +
           (variances ? VARIANCE_POWER * log((double)variances[col]) : 0);
}

void rq_trellis_fit_columns(const rq_band *band, const float *energies, const float *variances) {
    double mean = 0;
    for (size_t k = 0; k < band->cols; k++)
        mean += log_scale(energies, variances, k) / (double)band->cols;
    rq_random signs = {RQ_SIGN_SEED};
    for (size_t k = 0; k < band->cols; k++) {
        const float scale = (float)exp(log_scale(energies, variances, k) - mean);
        rq_trellis_column_scales(band)[k] =
            rq_float_to_bf16(rq_random_bits(&signs) >> 63 ? -scale : scale);
    }
}

void rq_trellis_factors(const rq_band *band, float *for_weights, float *for_inputs) {
    for (size_t k = 0; k < band->cols; k++) {
        const float scale = rq_bf16_to_float(rq_trellis_column_scales(band)[k]);
        for_weights[k] = 1 / scale;
        if (for_inputs)
            for_inputs[k] = scale;
    }
}

static double mean_square(const float *values, size_t count) {
    double sum = 0;
    for (size_t k = 0; k < count; k++)
        sum += (double)values[k] * values[k];
    return sum / (double)count;
}

/* The rotation evens out each of its two spans, and levels that are too narrow lose far more than
 * wide ones. */
uint16_t rq_trellis_fit_row(const rq_trellis *trellis, const float *rotated, size_t cols) {
    const size_t span = rq_rotation_span(cols);
    const double first = mean_square(rotated, span);
    const double last = span < cols ? mean_square(rotated + cols - span, span) : first;
    return rq_float_to_bf16((float)(sqrt(first > last ? first : last) / trellis->deviation));
}

static float in_levels(float value, float scale) {
    return scale > 0 ? value / scale : 0;
}

/* Streams wait here until there are enough for a search. */
struct queue {
    const rq_trellis *trellis;
    rq_search *search;
    rq_isa isa;
    size_t count;
    uint32_t *places[RQ_SEARCHED];
};

static void flush(struct queue *queue) {
    rq_search_rings(queue->trellis, queue->search, queue->count, queue->isa);
    for (size_t i = 0; i < queue->count; i++)
        rq_store_ring(queue->trellis, queue->search, i, queue->places[i]);
    queue->count = 0;
}

/* Takes `count` values that are `stride` apart, and zeros after them. */
static void enqueue(struct queue *queue, const float *values, size_t stride, size_t count,
                    float scale, uint32_t *words) {
    for (size_t place = 0; place < RQ_STREAM; place++) {
        const size_t k = rq_ring_column(place);
        queue->search->targets[place][queue->count] =
            rq_search_target(queue->trellis, k < count ? in_levels(values[k * stride], scale) : 0);
    }
    queue->places[queue->count++] = words;
    if (queue->count == RQ_SEARCHED)
        flush(queue);
}

bool rq_trellis_encode(const rq_band *band, const float *values, const float *energies,
                       rq_scratch *scratch, rq_isa isa, rq_error *error) {
    const rq_trellis *trellis = band->encoding.codec->trellis;
    const size_t cols = band->cols, search_bytes = rq_search_bytes(trellis);
    if (!rq_scratch_reserve(scratch, search_bytes + 2 * cols * sizeof(float), error))
        return false;
    struct queue queue = {trellis, memset(scratch->data, 0, sizeof(rq_search)), .isa = isa};
    float *factors = (float *)((char *)scratch->data + search_bytes), *rotated = factors + cols;
    rq_trellis_fit_columns(band, energies, NULL);
    rq_trellis_factors(band, factors, NULL);
    for (size_t row = 0; row < band->rows; row++) {
        rq_rotate(rotated, values + row * cols, factors, cols, isa);
        const uint16_t scale = rq_trellis_row_scales(band)[row] =
            rq_trellis_fit_row(trellis, rotated, cols);
        for (size_t k = 0; k < cols; k += RQ_STREAM)
            enqueue(&queue, rotated + k, 1, cols - k, rq_bf16_to_float(scale),
                    rq_trellis_stream(band, row, k / RQ_STREAM));
    }
    flush(&queue);
    return true;
}

static void fit_block(const rq_row_block *block, size_t first, size_t count, const rq_lanes *values,
                      const float *weights) {
    (void)first, (void)count, (void)values, (void)weights;
    const rq_band *band = &block->band;
    for (size_t r = 0; r < band->rows; r++)
        rq_trellis_row_scales(band)[r] = rq_trellis_fit_row(
            band->encoding.codec->trellis, block->rows + r * band->cols, band->cols);
}

static void round_streams(const rq_row_block *block, size_t first, rq_lanes *values) {
    const rq_band *band = &block->band;
    const uint16_t *scales = rq_trellis_row_scales(band);
    struct queue queue = {band->encoding.codec->trellis, block->workspace, .isa = block->isa};
    for (size_t r = 0; r < band->rows; r++)
        enqueue(&queue, &values[0][r], RQ_ROW_BLOCK, band->cols - first,
                rq_bf16_to_float(scales[r]), rq_trellis_stream(band, r, first / RQ_STREAM));
    flush(&queue);
    for (size_t r = 0; r < band->rows; r++) {
        float levels[RQ_STREAM];
        rq_stream_levels(queue.trellis, rq_trellis_stream(band, r, first / RQ_STREAM), RQ_STREAM,
                         levels);
        for (size_t k = 0; k < RQ_STREAM; k++)
            values[k][r] = levels[k] * rq_bf16_to_float(scales[r]);
    }
}

static void store_nothing(const rq_row_block *block) {
    (void)block;
}

static float largest(rq_encoding encoding) {
    (void)encoding;
    return 0x1p100f;
}

static size_t workspace_bytes(rq_encoding encoding) {
    return rq_search_bytes(encoding.codec->trellis);
}

const rq_rounder rq_trellis_rounder = {
    .round_cols = RQ_STREAM,
    .ignores_weights = true,
    .workspace_bytes = workspace_bytes,
    .largest = largest,
    .fit = fit_block,
    .round = round_streams,
    .store = store_nothing,
};
