#include "quant/carry.h"

#include "quant/codec.h"

rq_lattice rq_lattice_of(rq_encoding encoding) {
    return encoding.codec->lattice ? encoding.codec->lattice(encoding.option) : (rq_lattice){0};
}

bool rq_carries(rq_encoding from, rq_encoding to) {
    const rq_lattice source = rq_lattice_of(from), target = rq_lattice_of(to);
    if (!source.bits || !to.codec->set_grid || source.group % target.group)
        return false;
    if (target.anchor == RQ_OFFSET)
        return source.bits <= target.bits;
    /* Taking the zero point off the codes widens them by a bit. */
    return source.anchor != RQ_OFFSET &&
           source.bits + (source.anchor == RQ_ZERO_POINT) <= target.bits;
}

rq_encoding rq_fitting_encoding(rq_encoding from) {
    /* zero · scale has more digits than f16, so a zero point never becomes an offset here. */
    const rq_codec *const codecs[] = {&rq_int3, &rq_int4, &rq_int5, &rq_int6, &rq_int8};
    const size_t last = RQ_COUNT(codecs) - 1;
    for (size_t i = rq_lattice_of(from).anchor == RQ_ZERO_POINT ? last : 0; i <= last; i++)
        for (unsigned group = RQ_MAX_GROUP; group >= 32; group /= 2)
            if (rq_carries(from, (rq_encoding){codecs[i], group}))
                return (rq_encoding){codecs[i], group};
    return rq_plain_encoding(RQ_F32);
}

void rq_carry(const rq_band *to, const rq_band *from, const float *values, rq_isa isa) {
    const size_t group = rq_lattice_of(to->encoding).group;
    for (size_t row = 0; row < to->rows; row++)
        for (size_t col = 0; col < to->cols; col += group) {
            rq_grid grid = from->encoding.codec->grid(from, row, col);
            grid.scale = copysignf(rq_storable_scale(fabsf(grid.scale)), grid.scale);
            to->encoding.codec->set_grid(to, row, col, grid);
        }
    rq_round(to, values, isa);
}
