#include "quant/band.h"

#include "quant/stats.h"
#include "quant/trellis/trellis.h"

enum { PART_ALIGNMENT = 64 };

size_t rq_band_part_offset(const rq_band *band, int part) {
    const rq_part layout = rq_part_of(band->encoding, part, band->cols);
    return band->first_row / layout.rows_shared * layout.row_bytes;
}

size_t rq_band_part_bytes(const rq_band *band, int part) {
    const rq_part layout = rq_part_of(band->encoding, part, band->cols);
    const size_t end = rq_ceil_div(band->first_row + band->rows, layout.rows_shared);
    return end * layout.row_bytes - rq_band_part_offset(band, part);
}

size_t rq_band_own_bytes(const rq_band *band, int part) {
    const bool is_common = rq_part_of(band->encoding, part, 0).rows_shared == RQ_ALL_ROWS;
    return is_common && band->first_row ? 0 : rq_band_part_bytes(band, part);
}

size_t rq_band_bytes(const rq_band *band) {
    size_t bytes = 0;
    for (int part = 0; part < rq_part_count(band->encoding); part++)
        bytes += rq_round_up(rq_band_part_bytes(band, part), PART_ALIGNMENT);
    return bytes;
}

void rq_band_place(rq_band *band, void *memory) {
    uint8_t *next = memory;
    for (int part = 0; part < rq_part_count(band->encoding); part++) {
        band->parts[part] = next;
        next += rq_round_up(rq_band_part_bytes(band, part), PART_ALIGNMENT);
    }
}

rq_band rq_band_slice(const rq_band *band, size_t first, size_t rows) {
    rq_band slice = *band;
    slice.first_row += first;
    slice.rows = rq_min(rows, band->rows - first);
    for (int part = 0; part < rq_part_count(band->encoding); part++)
        slice.parts[part] = (uint8_t *)band->parts[part] +
                            (rq_band_part_offset(&slice, part) - rq_band_part_offset(band, part));
    return slice;
}

void rq_band_copy(const rq_band *to, const rq_band *from) {
    for (int part = 0; part < rq_part_count(to->encoding); part++)
        memcpy(to->parts[part], from->parts[part], rq_band_part_bytes(to, part));
}

size_t rq_encode_step(rq_encoding encoding) {
    size_t step = 1;
    for (int part = 0; part < rq_part_count(encoding); part++) {
        const size_t rows = rq_part_of(encoding, part, 0).rows_shared;
        step = rq_max(step, rows == RQ_ALL_ROWS ? 1 : rows);
    }
    return step;
}

static const rq_kernels *simd_kernels(const rq_band *band, rq_isa isa) {
    static const rq_kernels none = {0};
    const rq_kernels *kernels = band->encoding.codec->kernels[isa];
    return isa != RQ_ISA_SCALAR && kernels ? kernels : &none;
}

void rq_decode(const rq_band *band, float *values, rq_isa isa) {
    if (band->encoding.codec->trellis) {
        rq_trellis_decode(band, values, isa);
        return;
    }
    const rq_kernels *reference = band->encoding.codec->kernels[RQ_ISA_SCALAR];
    const rq_kernels *own = simd_kernels(band, isa), *fast = own->decode ? own : reference;
    const size_t cols = band->cols, whole = cols - cols % RQ_SIMD_STEP;
    for (size_t row = 0; row < band->rows; row++) {
        fast->decode(band, (rq_span){row, 0, whole}, values + row * cols);
        reference->decode(band, (rq_span){row, whole, cols}, values + row * cols);
    }
}

void rq_round(const rq_band *band, const float *values, rq_isa isa) {
    const rq_kernels *reference = band->encoding.codec->kernels[RQ_ISA_SCALAR];
    const rq_kernels *own = simd_kernels(band, isa), *fast = own->round ? own : reference;
    const size_t cols = band->cols, whole = cols - cols % RQ_SIMD_STEP;
    for (size_t row = 0; row < band->rows; row++) {
        fast->round(band, (rq_span){row, 0, whole}, values + row * cols);
        reference->round(band, (rq_span){row, whole, cols}, values + row * cols);
    }
}

void rq_fit(const rq_band *band, const float *values, rq_method method, rq_isa isa) {
    const rq_kernels *reference = band->encoding.codec->kernels[RQ_ISA_SCALAR];
    const rq_kernels *own = simd_kernels(band, isa), *fast = own->fit ? own : reference;
    if (fast->fit)
        fast->fit(band, values, method);
}

bool rq_needs_peak(rq_encoding encoding) {
    return encoding.codec->set_peak;
}

static void encode_trellis(const rq_band *band, const float *values, rq_isa isa) {
    rq_scratch scratch = {0};
    if (!rq_trellis_encode(band, values, NULL, &scratch, isa, &(rq_error){0}))
        memset(rq_trellis_row_scales(band), 0xFF, band->rows * sizeof(uint16_t));
    rq_scratch_free(&scratch);
}

void rq_encode_under(const rq_band *band, const float *values, float peak, rq_method method,
                     rq_isa isa) {
    if (band->encoding.codec->trellis) {
        encode_trellis(band, values, isa);
        return;
    }
    if (rq_needs_peak(band->encoding))
        band->encoding.codec->set_peak(
            band, peak > 0 ? peak : rq_peak(values, band->rows * band->cols, isa));
    const rq_kernels *reference = band->encoding.codec->kernels[RQ_ISA_SCALAR];
    const rq_kernels *own = simd_kernels(band, isa), *fast = own->encode ? own : reference;
    if (fast->encode) {
        fast->encode(band, values, method);
        return;
    }
    rq_fit(band, values, method, isa);
    rq_round(band, values, isa);
}

void rq_encode(const rq_band *band, const float *values, rq_method method, rq_isa isa) {
    rq_encode_under(band, values, 0, method, isa);
}
