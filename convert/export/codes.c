#include "convert/export/codes.h"

#include "quant/grid/offset.h"

bool rq_takes_codes(rq_encoding encoding, size_t cols) {
    return cols % RQ_MIN_GROUP == 0 && cols <= RQ_MAX_COLS && rq_lattice_of(encoding).bits <= 8;
}

rq_carrier rq_carrier_for(rq_encoding source, size_t cols, unsigned largest_group,
                          unsigned offset_bits) {
    const rq_lattice lattice = rq_lattice_of(source);
    /* Taking a zero point off the codes widens them by a bit. */
    const unsigned bits = lattice.bits + (lattice.anchor == RQ_ZERO_POINT);
    const unsigned levels = rq_levels_of(source) << (bits - lattice.bits);
    const bool centred = lattice.anchor != RQ_OFFSET;
    const rq_anchor anchor = centred || bits > offset_bits ? RQ_SIGNED : RQ_OFFSET;
    const rq_candidates candidates = rq_candidates_for(RQ_FOR_CARRYING);
    for (size_t i = 0; i < candidates.count; i++) {
        const rq_encoding to = candidates.encodings[i];
        const rq_lattice target = rq_lattice_of(to);
        if (target.anchor == anchor && target.group <= largest_group && cols % target.group == 0 &&
            rq_carries(source, to))
            return (rq_carrier){source.codec == to.codec ? source : to, (unsigned)target.group,
                                bits, levels, centred};
    }
    return (rq_carrier){{&rq_int8, RQ_MIN_GROUP}, RQ_MIN_GROUP, 8, 256, true};
}

/* It is asked for every block, which is too often to ask for the lattice. */
static bool is_centred(const rq_band *band) {
    return band->encoding.codec->parts[0].dtype == RQ_I8;
}

bool rq_unpack_row(const rq_band *band, size_t row, unsigned levels, uint8_t *restrict codes) {
    const size_t cols = band->cols;
    const unsigned zero = is_centred(band) ? levels / 2 : 0;
    band->encoding.codec->read_codes(band, row, codes);
    uint8_t largest = 0;
    for (size_t k = 0; k < cols; k++) {
        codes[k] = (uint8_t)(codes[k] + zero);
        largest = codes[k] > largest ? codes[k] : largest;
    }
    return largest < levels;
}

bool rq_codes_are_stream(rq_encoding encoding, unsigned levels) {
    return encoding.codec->parts[0].dtype == RQ_U8 && rq_levels_of(encoding) == levels;
}

rq_grid rq_grid_at(const rq_band *band, size_t row, size_t col, unsigned levels) {
    rq_grid grid = band->encoding.codec->grid(band, row, col);
    if (is_centred(band))
        grid.lowest = -(float)(levels >> 1) * grid.scale;
    return grid;
}

void rq_pack_row(const uint8_t *codes, size_t count, unsigned levels, uint8_t *stream) {
    const unsigned bits = (unsigned)__builtin_ctz(levels);
    if (bits == 8)
        memcpy(stream, codes, count);
    for (size_t k = 0; bits < 8 && k < count; k += 8) {
        uint64_t word;
        memcpy(&word, codes + k, sizeof word);
        word = rq_gather_codes(word, bits);
        for (size_t byte = 0; byte < bits; byte++)
            *stream++ = (uint8_t)(word >> 8 * byte);
    }
}

void rq_round_scales(const rq_band *band, size_t row) {
    const rq_codec *codec = band->encoding.codec;
    for (size_t col = 0; col < band->cols; col += rq_lattice_of(band->encoding).group) {
        rq_grid grid = codec->grid(band, row, col);
        grid.scale = rq_bf16_to_float(rq_float_to_bf16(grid.scale));
        codec->set_grid(band, row, col, grid);
    }
}

float rq_get_scale(const void *scales, rq_dtype dtype, size_t index) {
    if (dtype == RQ_F32)
        return ((const float *)scales)[index];
    const uint16_t bits = ((const uint16_t *)scales)[index];
    return dtype == RQ_F16 ? rq_f16_to_float(bits) : rq_bf16_to_float(bits);
}
