#include "convert/transcode.h"

#include <math.h>

#include "convert/evidence/weighted.h"
#include "convert/fingerprint.h"
#include "formats/names.h"
#include "quant/trellis/trellis.h"

/* Encoded values are decoded and measured in pieces that stay in the first-level cache. */
enum { MEASURED_VALUES = 4096 };

/* Fails at the first value that the tensor may not hold. `start` places `values` in it. */
static bool check_values(const rq_tensor *tensor, const float *values, size_t count, uint64_t start,
                         rq_error *error) {
    const bool may_be_infinite = rq_may_be_infinite(tensor);
    size_t i = 0;
    while (i < count && (isfinite(values[i]) || (may_be_infinite && isinf(values[i]))))
        i++;
    if (i == count)
        return true;
    rq_shape position = tensor->shape;
    uint64_t rest = start + i;
    for (int axis = position.rank; axis-- > 0; rest /= tensor->shape.dims[axis])
        position.dims[axis] = rest % tensor->shape.dims[axis];
    return rq_fail(error, "%s: %s holds %s at %s", rq_tensor_path(tensor), tensor->name,
                   isnan(values[i]) ? "NaN" : "infinity", rq_shape_label(&position).text);
}

static size_t measured_rows(size_t cols) {
    return rq_ceil_div(MEASURED_VALUES, cols);
}

/* Leaves `*importance` NULL where the band's columns all count alike. */
static bool read_importance(rq_transcoder *transcoder, const rq_transcoder_input *input,
                            const rq_window *window, rq_encoding encoding, const float **importance,
                            rq_error *error) {
    const rq_imatrix_entry *entry = input->importance;
    if (!entry || !rq_can_weigh(encoding) || rq_encoding_equal(input->tensor->encoding, encoding) ||
        rq_carries(input->tensor->encoding, encoding))
        return true;
    if (!rq_scratch_reserve(&transcoder->importance, window->cols * sizeof(float), error))
        return false;
    float *sums = transcoder->importance.data;
    if (!rq_imatrix_read(input->imatrix, entry, window->matrix, sums, error))
        return false;
    *importance = rq_tells_columns_apart(sums, window->cols) ? sums : NULL;
    return true;
}

static bool encode_strip(rq_transcoder *transcoder, const rq_band *strip, const rq_band *from,
                         const float *values, const float *importance, float peak,
                         rq_error *error) {
    if (importance)
        return rq_encode_weighted(strip, values, importance, peak, &transcoder->lanes, error);
    if (rq_encoding_is_rotated(strip->encoding))
        return rq_trellis_encode(strip, values, NULL, &transcoder->lanes, transcoder->isa, error);
    if (rq_carries(from->encoding, strip->encoding))
        rq_carry(strip, from, values, transcoder->isa);
    else
        rq_encode_under(strip, values, peak, transcoder->method, transcoder->isa);
    return true;
}

static void measure_strip(const rq_transcoder *transcoder, const rq_band *strip,
                          const float *values, rq_stats *stats) {
    const size_t cols = strip->cols, step = measured_rows(cols);
    for (size_t row = 0; row < strip->rows; row += step) {
        const rq_band piece = rq_band_slice(strip, row, step);
        rq_decode(&piece, transcoder->decoded.data, transcoder->isa);
        rq_measure_roughly(stats, values + row * cols, transcoder->decoded.data, piece.rows * cols,
                           transcoder->isa);
    }
}

bool rq_transcode(rq_transcoder *transcoder, const rq_transcoder_input *input,
                  const rq_window *window, rq_encoding encoding, rq_band *band, rq_stats *stats,
                  rq_error *error) {
    const rq_tensor *source = input->tensor;
    *stats = (rq_stats){0};
    rq_band stored;
    if (!rq_read_band(source, window, &transcoder->stored, &stored, error))
        return false;
    *band = stored;
    transcoder->fingerprint = rq_band_fingerprint(&stored, window);
    if (!rq_encoding_is_real(encoding))
        return true;

    const bool copied = rq_encoding_equal(encoding, source->encoding) && input->peak == 0;
    const size_t cols = window->cols, row_bytes = cols * sizeof(float);
    const float *importance = NULL;
    if (!read_importance(transcoder, input, window, encoding, &importance, error))
        return false;
    const bool takes_blocks = importance || rq_encoding_is_rotated(encoding);
    const size_t strip_rows =
        rq_min(takes_blocks ? RQ_ROW_BLOCK : rq_strip_rows(encoding), window->rows);
    if (!rq_scratch_reserve(&transcoder->values, strip_rows * row_bytes, error))
        return false;
    if (!copied) {
        *band = rq_window_band(window, encoding);
        if (!rq_scratch_reserve(&transcoder->encoded, rq_band_bytes(band), error) ||
            !rq_scratch_reserve(&transcoder->decoded, measured_rows(cols) * row_bytes, error))
            return false;
        rq_band_place(band, transcoder->encoded.data);
        if (input->result && !rq_fill_band(input->result, window->matrix, band, error))
            return false;
    }

    float *values = transcoder->values.data;
    for (size_t row = 0; row < window->rows; row += strip_rows) {
        const rq_band from = rq_band_slice(&stored, row, strip_rows);
        const rq_band to = rq_band_slice(band, row, strip_rows);
        rq_decode(&from, values, transcoder->isa);
        const size_t count = from.rows * cols;
        const bool finite = isfinite(rq_peak(values, count, transcoder->isa));
        transcoder->unsound = !finite && !check_values(source, values, count,
                                                       rq_window_start(window) + row * cols, error);
        if (transcoder->unsound)
            return false;
        if (copied)
            continue;
        if (finite && !input->result &&
            !encode_strip(transcoder, &to, &from, values, importance, input->peak, error))
            return false;
        if (finite)
            measure_strip(transcoder, &to, values, stats);
        else
            stats->noise = NAN;
    }
    return true;
}

void rq_transcoder_hand_over(rq_transcoder *transcoder, const rq_band *band, rq_scratch *memory) {
    const bool was_copied = band->parts[0] == transcoder->stored.data;
    rq_scratch *own = was_copied ? &transcoder->stored : &transcoder->encoded;
    const rq_scratch spare = *memory;
    *memory = *own;
    *own = spare;
}

void rq_transcoder_free(rq_transcoder *transcoder) {
    rq_scratch_free(&transcoder->stored);
    rq_scratch_free(&transcoder->encoded);
    rq_scratch_free(&transcoder->values);
    rq_scratch_free(&transcoder->decoded);
    rq_scratch_free(&transcoder->importance);
    rq_scratch_free(&transcoder->lanes);
}
