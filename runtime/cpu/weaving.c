/* Weaving bands of rows into panels. */
#include "quant/fp4/fp4.h"
#include "quant/gguf/bits.h"
#include "quant/grid/int8.h"
#include "quant/grid/offset.h"
#include "quant/grid/unary.h"
#include "runtime/cpu/panels.h"

/* Deals a row's `size` bytes out to its lane, `unit` bytes at a time. */
static inline void weave(uint8_t *block, size_t lane, const uint8_t *from, size_t size,
                         size_t unit) {
    for (size_t i = 0; i < size; i += unit)
        memcpy(block + i * RQ_PANEL + lane * unit, from + i, unit);
}

static inline void weave_plane(uint8_t *plane, size_t lane, const uint32_t *quads, unsigned skipped,
                               unsigned bits) {
    const uint32_t mask = 0x01010101 * ((1U << bits) - 1);
    for (size_t i = 0; i < bits; i++) {
        uint32_t word = 0;
        for (size_t quad = i; quad < RQ_BLOCK / RQ_QUAD; quad += bits)
            word |= (quads[quad] >> skipped & mask) << (quad - i);
        memcpy(plane + rq_woven_at(lane, i * RQ_QUAD), &word, RQ_QUAD);
    }
}

/* `quads` holds a byte for each code. */
static inline void weave_planes(rq_panel_kind kind, uint8_t *block, size_t lane,
                                const uint32_t *quads) {
    const unsigned *planes = rq_panel_layouts[kind].planes;
    weave_plane(block, lane, quads, 0, planes[0]);
    weave_plane(block + planes[0] * RQ_QUAD * RQ_PANEL, lane, quads, planes[0], planes[1]);
}

static inline void weave_stream(rq_panel_kind kind, uint8_t *block, size_t lane,
                                const uint8_t *stream) {
    const unsigned *planes = rq_panel_layouts[kind].planes;
    uint32_t quads[RQ_BLOCK / RQ_QUAD];
    rq_spread_block((uint8_t *)quads, stream, planes[0] + planes[1]);
    weave_planes(kind, block, lane, quads);
}

/* The kernels read a NaN code as a number, so it spoils its group's scale instead. */
static void pack_fp8(uint8_t *block, size_t lane, const uint8_t *codes, float scale, float *place) {
    weave(block, lane, codes, RQ_BLOCK, 1);
    bool any_nan = isnan(*place);
    for (size_t k = 0; k < RQ_BLOCK; k++)
        any_nan |= (codes[k] & 0x7F) == 0x7F;
    *place = any_nan ? NAN : scale;
}

static void pack_fp4_scales(rq_panel_kind kind, rq_panel_place at, const rq_band *band, size_t row,
                            size_t block) {
    const size_t runs = rq_panel_layouts[kind].runs, count = band->cols * runs / RQ_BLOCK;
    uint8_t *scales = (uint8_t *)at.header + at.index * runs * RQ_PANEL + row % RQ_PANEL;
    for (size_t run = block * runs; run < rq_min((block + 1) * runs, count);
         run++, scales += RQ_PANEL)
        *scales = rq_fp4_scale_codes(band, row)[run];
}

/* A NaN scale is read as a number too, and spoils its row's global scale. */
static float fp4_global(const rq_band *band, size_t row) {
    const rq_fp4_scales scales = rq_fp4_scales_of(band, row);
    const uint8_t nan = scales.has_global ? 0x7F : 0xFF;
    bool any_nan = false;
    for (size_t i = 0, count = band->cols / band->encoding.codec->block; i < count; i++)
        any_nan |= (scales.codes[i] & nan) == nan;
    return any_nan ? NAN : scales.global;
}

static void pack_fp4_globals(const rq_panels *panels, const rq_band *band) {
    for (size_t row = 0; row < rq_round_up(band->rows, RQ_PANEL); row++)
        rq_panel_globals(panels, (band->first_row + row) / RQ_PANEL)[row % RQ_PANEL] =
            row < band->rows ? fp4_global(band, row) : 1;
}

static void weave_lowered(uint8_t *block, size_t lane, const uint8_t *codes) {
    uint8_t lowered[RQ_BLOCK];
    for (size_t k = 0; k < RQ_BLOCK; k++)
        lowered[k] = codes[k] ^ 0x80;
    weave(block, lane, lowered, RQ_BLOCK, RQ_QUAD);
}

static void weave_signs(uint8_t *block, size_t lane, const uint8_t *signs) {
    uint32_t row, *columns = (uint32_t *)(block + RQ_BLOCK_VALUES);
    memcpy(&row, signs, sizeof row);
    for (size_t k = 0; k < RQ_BLOCK; k++)
        columns[k] |= (row >> k & 1) << lane;
}

static void pack_block(rq_panel_kind kind, rq_panel_place at, const rq_band *band, size_t row,
                       size_t block, const uint8_t *codes) {
    const size_t lane = row % RQ_PANEL;
    uint16_t *halves = at.header;
    switch (kind) {
    case RQ_PANEL_INT8:
        weave(at.block, lane, codes, RQ_BLOCK, RQ_QUAD);
        halves[lane] = rq_int8_scales(band, row)[at.group];
        break;
    case RQ_PANEL_INT3 ... RQ_PANEL_INT6:
    case RQ_PANEL_UINT8:
        /* The usual kind gets a loop of its own, with constant widths. */
        if (kind == RQ_PANEL_INT4)
            weave_stream(RQ_PANEL_INT4, at.block, lane, codes);
        else if (kind == RQ_PANEL_UINT8)
            weave_lowered(at.block, lane, codes);
        else
            weave_stream(kind, at.block, lane, codes);
        halves[lane] = rq_offset_grids(band, row)[2 * at.group];
        halves[RQ_PANEL + lane] = rq_offset_grids(band, row)[2 * at.group + 1];
        break;
    case RQ_PANEL_NVFP4:
    case RQ_PANEL_MXFP4:
        weave_stream(RQ_PANEL_INT4, at.block, lane, codes);
        pack_fp4_scales(kind, at, band, row, block);
        break;
    case RQ_PANEL_FP8:
        pack_fp8(at.block, lane, codes, rq_fp8_scales(band, row)[at.group], at.header);
        break;
    case RQ_PANEL_FP8_ROWS:
        pack_fp8(at.block, lane, codes, *rq_fp8_row_scale(band, row), (float *)at.header + lane);
        break;
    case RQ_PANEL_UNARY:
        weave(at.block, lane, codes, RQ_BLOCK, 1);
        weave_signs(at.block, lane, rq_unary_signs(band, row) + block * (RQ_BLOCK / 8));
        ((float *)at.header)[lane] = *rq_unary_scale(band, row);
        break;
    case RQ_PANEL_BF16:
        weave(at.block, lane, codes, RQ_BLOCK * sizeof(uint16_t), RQ_QUAD);
        break;
    case RQ_PANEL_F32:
        weave(at.block, lane, codes, RQ_BLOCK * sizeof(float), sizeof(float));
        break;
    default:
        weave(at.block, lane, codes, RQ_BLOCK * sizeof(uint16_t), sizeof(uint16_t));
    }
}

static void pack_own_encoding(const rq_panels *panels, const rq_band *band) {
    const size_t row_bytes = rq_part_of(band->encoding, 0, band->cols).row_bytes;
    const size_t step = rq_part_of(band->encoding, 0, RQ_BLOCK).row_bytes;
    for (size_t first = 0; first < band->rows; first += RQ_PANEL)
        for (size_t block = 0; block < panels->blocks; block++) {
            const rq_panel_place at = rq_panels_place(panels, band->first_row + first, block);
            const size_t left = row_bytes - block * step;
            uint8_t padded[RQ_BLOCK * sizeof(float)] = {0};
            for (size_t row = first; row < rq_min(first + RQ_PANEL, band->rows); row++) {
                const uint8_t *codes = (uint8_t *)band->parts[0] + row * row_bytes + block * step;
                pack_block(panels->kind, at, band, row, block,
                           left < step ? memcpy(padded, codes, left) : codes);
            }
        }
    if (rq_panel_is_fp4(panels->kind))
        pack_fp4_globals(panels, band);
}

static void pack_trellis(const rq_panels *panels, const rq_band *band) {
    const size_t words =
        rq_ceil_div(band->cols, RQ_STREAM) * rq_stream_words(panels->trellis->bits);
    for (size_t row = 0; row < band->rows; row++) {
        const uint32_t *from = rq_trellis_stream(band, row, 0);
        uint32_t *to = rq_panel_word(panels, band->first_row + row, 0);
        for (size_t i = 0; i < words; i++)
            to[i * RQ_PANEL] = from[i];
        *rq_panel_row_scale(panels, band->first_row + row) =
            rq_bf16_to_float(rq_trellis_row_scales(band)[row]);
    }
    for (size_t k = 0; !band->first_row && k < band->cols; k++)
        rq_panels_column_scales(panels)[k] = rq_bf16_to_float(rq_trellis_column_scales(band)[k]);
}

#define INLINE static inline __attribute__((always_inline))

INLINE void put_multiple(rq_panel_kind kind, uint8_t *header, size_t lane, size_t run, size_t which,
                         float multiple) {
    unsigned rest = (unsigned)((int)multiple - rq_panel_lowest_multiple(kind));
    for (size_t plane = 0; plane < 2 && rq_panel_layouts[kind].multiple_planes[plane]; plane++) {
        const rq_panel_field field = rq_panel_multiple(kind, plane, run, which);
        header[field.at + lane] |= (uint8_t)((rest & ((1U << field.bits) - 1)) << field.shift);
        rest >>= field.bits;
    }
}

/* One of GGUF's blocks is one row of a group. */
INLINE void pack_gguf_block(rq_panel_kind kind, rq_panel_place at, size_t lane,
                            const rq_gguf_type *type, const uint8_t *bytes) {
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

    for (size_t b = 0; b < blocks; b++, at.block += rq_panel_layouts[kind].block_bytes) {
        uint32_t quads[RQ_BLOCK / RQ_QUAD];
        uint8_t *codes = (uint8_t *)quads;
        for (size_t k = 0; k < RQ_BLOCK; k++)
            codes[k] = (uint8_t)(block.codes[b * RQ_BLOCK + k] + rq_panel_middle_code(kind));
        if (rq_panel_layouts[kind].planes[0])
            weave_planes(kind, at.block, lane, quads);
        else
            weave(at.block, lane, codes, RQ_BLOCK, RQ_QUAD);
    }
}

INLINE void pack_gguf(rq_panel_kind kind, const rq_panels *panels, const rq_band *band) {
    const rq_gguf_type *type = band->encoding.codec->gguf;
    const size_t row_bytes = band->cols / type->values * type->bytes;
    for (size_t first = 0; first < band->rows; first += RQ_PANEL)
        for (size_t block = 0; block < panels->blocks; block += panels->group_blocks) {
            const rq_panel_place at = rq_panels_place(panels, band->first_row + first, block);
            const uint8_t *bytes = rq_gguf_block_at(band, first, block * RQ_BLOCK);
            for (size_t lane = 0; lane < rq_min(RQ_PANEL, band->rows - first); lane++)
                pack_gguf_block(kind, at, lane, type, bytes + lane * row_bytes);
        }
}

/* Each kind gets a loop of its own, with constant widths. */
#define PACK_GGUF(kind)                \
    case kind:                         \
        pack_gguf(kind, panels, band); \
        break

void rq_panels_pack(const rq_panels *panels, const rq_band *band) {
    switch (band->encoding.codec->gguf ? panels->kind : RQ_PANEL_KINDS) {
        PACK_GGUF(RQ_PANEL_INT4);
        PACK_GGUF(RQ_PANEL_INT5);
        PACK_GGUF(RQ_PANEL_INT8);
        PACK_GGUF(RQ_PANEL_Q4_0);
        PACK_GGUF(RQ_PANEL_Q5_0);
        PACK_GGUF(RQ_PANEL_IQ4_NL);
        PACK_GGUF(RQ_PANEL_IQ4_XS);
        PACK_GGUF(RQ_PANEL_Q2_K);
        PACK_GGUF(RQ_PANEL_Q3_K);
        PACK_GGUF(RQ_PANEL_Q4_K);
        PACK_GGUF(RQ_PANEL_Q5_K);
        PACK_GGUF(RQ_PANEL_Q6_K);
    default:
        (panels->trellis ? pack_trellis : pack_own_encoding)(panels, band);
    }
}
