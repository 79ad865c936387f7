/* Weaving bands of GGUF's blocks into panels. */
#include "quant/gguf/bits.h"
#include "runtime/cpu/weaving.h"

INLINE void put_multiple(rq_panel_kind kind, uint8_t *header, size_t lane, size_t run, size_t which,
                         float multiple) {
    unsigned rest = (unsigned)((int)multiple - rq_panel_lowest_multiple(kind));
    for (size_t plane = 0; plane < 2 && rq_panel_layouts[kind].multiple_planes[plane]; plane++) {
        const rq_panel_field field = rq_panel_multiple(kind, plane, run, which);
        header[field.at + lane] |= (uint8_t)((rest & ((1U << field.bits) - 1)) << field.shift);
        rest >>= field.bits;
    }
}

/* One of GGUF's blocks is one row of a group. Its codes go to `quads`. */
INLINE void pack_gguf_block(rq_panel_kind kind, rq_panel_place at, size_t lane,
                            const rq_gguf_type *type, const uint8_t *bytes, void *quads) {
    const bool has_multiples = rq_panel_layouts[kind].multiple_planes[0];
    const size_t blocks = has_multiples ? RQ_SUPER_BLOCK / RQ_BLOCK : 1;
    uint16_t *halves = at.header;
    halves[lane] = (uint16_t)rq_u16_at(bytes + type->d_at);
    if (rq_panel_has_offset(kind)) /* a K-quant subtracts its dmin */
        halves[RQ_PANEL + lane] =
            (uint16_t)(rq_u16_at(bytes + type->d_at + 2) ^ (has_multiples ? 0x8000 : 0));

    rq_gguf_block block;
    if (has_multiples) {
        rq_gguf_unpack_multiples(type, bytes, &block);
#pragma GCC unroll 16
        for (size_t run = 0; run < blocks * rq_panel_layouts[kind].runs; run++) {
            put_multiple(kind, at.header, lane, run, 0, block.scales[run]);
            if (rq_panel_has_offset(kind))
                put_multiple(kind, at.header, lane, run, 1, -block.offsets[run]);
        }
    } else {
        type->unpack(bytes, &block);
    }

    for (size_t k = 0; k < blocks * RQ_BLOCK; k++)
        block.codes[k] = (int8_t)(block.codes[k] + rq_panel_middle_code(kind));
    rq_weave(quads, lane, block.codes, blocks * RQ_BLOCK, RQ_QUAD);
}

INLINE void pack_gguf(rq_panel_kind kind, const rq_panels *panels, const rq_band *band) {
    const rq_gguf_type *type = band->encoding.codec->gguf;
    const bool has_planes = rq_panel_layouts[kind].planes[0];
    const size_t row_bytes = band->cols / type->values * type->bytes;
    for (size_t first = 0; first < band->rows; first += RQ_PANEL)
        for (size_t block = 0; block < panels->blocks; block += panels->group_blocks) {
            const rq_panel_place at = rq_panels_place(panels, band->first_row + first, block);
            const uint8_t *bytes = rq_gguf_block_at(band, first, block * RQ_BLOCK);
            rq_quads quads[RQ_SUPER_BLOCK / RQ_BLOCK];
            if (band->rows - first < RQ_PANEL)
                memset(quads, 0, sizeof quads);
            for (size_t lane = 0; lane < rq_min(RQ_PANEL, band->rows - first); lane++)
                pack_gguf_block(kind, at, lane, type, bytes + lane * row_bytes,
                                has_planes ? (void *)quads : at.block);
            for (size_t b = 0; has_planes && b < panels->group_blocks; b++)
                rq_weave_planes(kind, at.block + b * rq_panel_layouts[kind].block_bytes, quads[b]);
        }
}

void rq_panels_pack_gguf(const rq_panels *panels, const rq_band *band) {
    switch (panels->kind) {
        RQ_PACK(pack_gguf, INT4);
        RQ_PACK(pack_gguf, INT5);
        RQ_PACK(pack_gguf, INT8);
        RQ_PACK(pack_gguf, Q4_0);
        RQ_PACK(pack_gguf, Q5_0);
        RQ_PACK(pack_gguf, IQ4_NL);
        RQ_PACK(pack_gguf, IQ4_XS);
        RQ_PACK(pack_gguf, Q2_K);
        RQ_PACK(pack_gguf, Q3_K);
        RQ_PACK(pack_gguf, Q4_K);
        RQ_PACK(pack_gguf, Q5_K);
    default:
        pack_gguf(RQ_PANEL_Q6_K, panels, band);
    }
}
