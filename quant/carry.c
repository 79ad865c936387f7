#include "quant/carry.h"

#include "quant/codec.h"

rq_lattice rq_lattice_of(rq_encoding encoding) {
    return encoding.codec->lattice ? encoding.codec->lattice(encoding) : (rq_lattice){0};
}

unsigned rq_levels_of(rq_encoding encoding) {
    return encoding.codec->option_kind == RQ_MAGNITUDE_OPTION ? 2 * encoding.option + 1
                                                              : 1U << rq_lattice_of(encoding).bits;
}

bool rq_carries(rq_encoding from, rq_encoding to) {
    const rq_lattice source = rq_lattice_of(from), target = rq_lattice_of(to);
    if (!source.bits || !to.codec->set_grid || source.group % target.group)
        return false;
    if (target.anchor == RQ_OFFSET)
        return source.bits <= target.bits;
    if (target.anchor == RQ_ZERO_POINT)
        return source.anchor != RQ_OFFSET && source.bits <= target.bits;
    /* Taking the zero point off the codes widens them by a bit. */
    return source.anchor != RQ_OFFSET &&
           source.bits + (source.anchor == RQ_ZERO_POINT) <= target.bits;
}

rq_encoding rq_fitting_encoding(rq_encoding from) {
    const rq_candidates candidates = rq_candidates_for(RQ_FOR_CARRYING);
    /* zero · scale has more digits than f16, so a zero point never becomes an offset here. */
    const bool has_zero_point = rq_lattice_of(from).anchor == RQ_ZERO_POINT;
    for (size_t i = 0; i < candidates.count; i++) {
        const rq_encoding to = candidates.encodings[i];
        if (rq_carries(from, to) && !(has_zero_point && rq_lattice_of(to).anchor == RQ_OFFSET))
            return to;
    }
    return rq_plain_encoding(RQ_F32);
}

void rq_carry(const rq_band *to, const rq_band *from, const float *values, rq_isa isa) {
    const size_t group = rq_lattice_of(to->encoding).group;
    const unsigned spared = rq_spared_digits(to);
    for (size_t row = 0; row < to->rows; row++)
        for (size_t col = 0; col < to->cols; col += group) {
            rq_grid grid = from->encoding.codec->grid(from, row, col);
            grid.scale = copysignf(rq_storable_scale(fabsf(grid.scale), spared), grid.scale);
            grid.lowest = rq_storable_offset(grid.lowest, spared);
            to->encoding.codec->set_grid(to, row, col, grid);
        }
    rq_round(to, values, isa);
}
