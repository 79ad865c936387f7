/* Weaving bands of our own encodings into panels. */
#include "runtime/cpu/weaving.h"

#include "quant/fp4/fp4.h"
#include "quant/grid/int8.h"
#include "quant/grid/offset.h"
#include "quant/grid/unary.h"

/* The block holds each row's stream of codes, a word at a time, and gets their planes instead. */
INLINE void streams_to_planes(rq_panel_kind kind, uint8_t *block) {
    const size_t bits = rq_panel_layouts[kind].planes[0] + rq_panel_layouts[kind].planes[1];
    const uint32_t *words = (const uint32_t *)block;
    const uint32_t one = (1U << bits) - 1, two = (1U << 2 * bits) - 1;
    rq_quads quads;
    UNROLLED (quad, RQ_BLOCK / RQ_QUAD) {
        const size_t word = quad * RQ_QUAD * bits / 32, shift = quad * RQ_QUAD * bits % 32;
        for (size_t lane = 0; lane < RQ_PANEL; lane++) {
            uint32_t codes = words[word * RQ_PANEL + lane] >> shift;
            if (shift + RQ_QUAD * bits > 32)
                codes |= words[(word + 1) * RQ_PANEL + lane] << (32 - shift);
            codes = (codes & two) | (codes >> 2 * bits & two) << 16;
            quads[quad][lane] = (codes & one * 0x10001) | (codes >> bits & one * 0x10001) << 8;
        }
    }
    rq_weave_planes(kind, block, quads);
}

/* Turns magnitudes below 16 into codes around that. */
static void apply_signs(rq_quads quads, const uint32_t signs[RQ_PANEL]) {
    UNROLLED (quad, RQ_BLOCK / RQ_QUAD)
        for (size_t lane = 0; lane < RQ_PANEL; lane++) {
            const uint32_t four = signs[lane] >> quad * RQ_QUAD & 15, two = four | four << 14;
            const uint32_t ones = (two | two << 7) & 0x01010101;
            const uint32_t negative = quads[quad][lane] & ((ones << 4) - ones);
            quads[quad][lane] += 0x10101010 - 2 * negative;
        }
}

/* Gives each column a word, with a bit for each row. */
static void weave_signs(uint32_t columns[RQ_BLOCK], const uint32_t signs[RQ_PANEL]) {
    for (size_t lane = 0; lane < RQ_PANEL; lane++)
        for (size_t k = 0; k < RQ_BLOCK; k++)
            columns[k] |= (signs[lane] >> k & 1) << lane;
}

static inline void interleave_halves(uint8_t *restrict to, const uint8_t *restrict from) {
    for (size_t i = 0; i < RQ_BLOCK_VALUES / 2; i++) {
        to[2 * i] = from[i];
        to[2 * i + 1] = from[RQ_BLOCK_VALUES / 2 + i];
    }
}

/* Each interleaving moves one bit of the row's number below the column's. */
static void transpose_bytes(uint8_t block[RQ_BLOCK_VALUES]) {
    uint8_t other[RQ_BLOCK_VALUES];
    memcpy(other, block, sizeof other);
    for (size_t twice = 0; twice < 2; twice++) {
        interleave_halves(block, other);
        interleave_halves(other, block);
    }
    interleave_halves(block, other);
}

/* The kernels read a NaN code as a number, so it spoils its group's scale instead. */
static void spoil_fp8_scales(rq_panel_kind kind, rq_panel_place at) {
    uint8_t largest[RQ_PANEL] = {0};
    for (size_t k = 0; k < RQ_BLOCK; k++)
        for (size_t lane = 0; lane < RQ_PANEL; lane++) {
            const uint8_t magnitude = at.block[k * RQ_PANEL + lane] & 0x7F;
            largest[lane] = magnitude > largest[lane] ? magnitude : largest[lane];
        }
    for (const uint8_t *nan; (nan = memchr(largest, 0x7F, sizeof largest));) {
        ((float *)at.header)[kind == RQ_PANEL_FP8 ? 0 : nan - largest] = NAN;
        largest[nan - largest] = 0;
    }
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

/* One row of a group's header. */
INLINE void pack_scales(rq_panel_kind kind, rq_panel_place at, const rq_band *band, size_t row) {
    const size_t lane = row % RQ_PANEL;
    uint16_t *halves = at.header;
    float *floats = at.header;
    if (kind == RQ_PANEL_INT8) {
        halves[lane] = rq_int8_scales(band, row)[at.group];
    } else if (rq_panel_has_offset(kind)) {
        halves[lane] = rq_offset_grids(band, row)[2 * at.group];
        halves[RQ_PANEL + lane] = rq_offset_grids(band, row)[2 * at.group + 1];
    } else if (kind == RQ_PANEL_UNARY5 || kind == RQ_PANEL_UNARY) {
        floats[lane] = *rq_unary_scale(band, row);
    } else if (kind == RQ_PANEL_FP8_ROWS) {
        floats[lane] = *rq_fp8_row_scale(band, row);
    } else if (kind == RQ_PANEL_FP8) {
        *floats = rq_fp8_scales(band, row)[at.group];
    }
}

/* The bytes of a row that stay together when a block's rows are gathered. */
INLINE size_t unit_of(rq_panel_kind kind) {
    if (rq_panel_is_scaled_float(kind))
        return RQ_BLOCK; /* and are then transposed */
    return kind == RQ_PANEL_F16 ? sizeof(uint16_t) : RQ_QUAD;
}

/* Gathers one block of the rows from `first` up to `end`, as they are stored. */
INLINE void gather_codes(rq_panel_kind kind, void *to, const rq_band *band, size_t row_bytes,
                         size_t first, size_t end, size_t block) {
    const bool is_unary = kind == RQ_PANEL_UNARY5 || kind == RQ_PANEL_UNARY;
    const size_t size = is_unary ? RQ_BLOCK : rq_panel_layouts[kind].block_bytes / RQ_PANEL;
    const size_t left = row_bytes - block * size;
    const uint8_t *codes = (uint8_t *)band->parts[0] + first * row_bytes + block * size;
    for (size_t lane = 0; left >= size && lane < end - first; lane++)
        rq_weave(to, lane, codes + lane * row_bytes, size, unit_of(kind));
    for (size_t lane = 0; left < size && lane < end - first; lane++) {
        uint8_t padded[RQ_BLOCK * sizeof(float)] = {0};
        rq_weave(to, lane, memcpy(padded, codes + lane * row_bytes, left), size, unit_of(kind));
    }
}

INLINE void pack_unary_codes(rq_panel_kind kind, uint8_t *to, const rq_band *band, size_t first,
                             size_t end, size_t block) {
    uint32_t signs[RQ_PANEL] = {0};
    for (size_t row = first; row < end; row++)
        memcpy(&signs[row - first], rq_unary_signs(band, row) + block * sizeof *signs,
               sizeof *signs);
    if (kind == RQ_PANEL_UNARY) {
        gather_codes(kind, to, band, band->cols, first, end, block);
        transpose_bytes(to);
        weave_signs((uint32_t *)(to + RQ_BLOCK_VALUES), signs);
        return;
    }
    rq_quads quads = {0};
    gather_codes(kind, quads, band, band->cols, first, end, block);
    apply_signs(quads, signs);
    rq_weave_planes(kind, to, quads);
}

/* Turns what gather_codes left into the block. */
INLINE void finish_codes(rq_panel_kind kind, rq_panel_place at) {
    if (rq_panel_layouts[kind].planes[0]) {
        streams_to_planes(kind, at.block);
    } else if (kind == RQ_PANEL_UINT8) {
        for (size_t i = 0; i < RQ_BLOCK_VALUES; i++)
            at.block[i] ^= 0x80;
    } else if (kind == RQ_PANEL_FP8 || kind == RQ_PANEL_FP8_ROWS) {
        transpose_bytes(at.block);
        spoil_fp8_scales(kind, at);
    }
}

INLINE void pack(rq_panel_kind kind, const rq_panels *panels, const rq_band *band) {
    const size_t row_bytes = rq_part_of(band->encoding, 0, band->cols).row_bytes;
    for (size_t first = 0; first < band->rows; first += RQ_PANEL)
        for (size_t block = 0; block < panels->blocks; block++) {
            const rq_panel_place at = rq_panels_place(panels, band->first_row + first, block);
            const size_t end = rq_min(first + RQ_PANEL, band->rows);
            for (size_t row = first; row < end; row++)
                if (rq_panel_is_fp4(kind))
                    pack_fp4_scales(kind, at, band, row, block);
                else if (!at.index)
                    pack_scales(kind, at, band, row);
            if (kind == RQ_PANEL_UNARY5 || kind == RQ_PANEL_UNARY) {
                pack_unary_codes(kind, at.block, band, first, end, block);
            } else {
                gather_codes(kind, at.block, band, row_bytes, first, end, block);
                finish_codes(kind, at);
            }
        }
    if (rq_panel_is_fp4(kind))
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

void rq_panels_pack(const rq_panels *panels, const rq_band *band) {
    if (band->encoding.codec->gguf) {
        rq_panels_pack_gguf(panels, band);
        return;
    }
    switch (panels->kind) {
        RQ_PACK(pack, INT3);
        RQ_PACK(pack, INT4);
        RQ_PACK(pack, INT5);
        RQ_PACK(pack, INT6);
        RQ_PACK(pack, INT8);
        RQ_PACK(pack, UINT8);
        RQ_PACK(pack, UNARY5);
        RQ_PACK(pack, NVFP4);
        RQ_PACK(pack, MXFP4);
        RQ_PACK(pack, FP8);
        RQ_PACK(pack, FP8_ROWS);
        RQ_PACK(pack, UNARY);
        RQ_PACK(pack, F16);
        RQ_PACK(pack, BF16);
        RQ_PACK(pack, F32);
    default:
        pack_trellis(panels, band);
    }
}
