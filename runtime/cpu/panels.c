#include "runtime/cpu/panels.h"

#include "quant/float/fp8.h"
#include "quant/grid/int8.h"
#include "quant/grid/offset.h"
#include "quant/grid/unary.h"

enum { QUAD = 4 };

/* False where an encoding has no kind of its own. */
static bool find_kind(rq_encoding encoding, rq_panel_kind *kind) {
    static const rq_encoding encodings[RQ_PANEL_KINDS] = {
        {&rq_int3, 0},        {&rq_int4, 0},       {&rq_int5, 0},  {&rq_int6, 0},
        {&rq_int8, 0},        {&rq_fp8, 0},        {&rq_unary, 0}, {&rq_plain, RQ_F16},
        {&rq_plain, RQ_BF16}, {&rq_plain, RQ_F32},
    };
    if (encoding.codec->decodes_as)
        encoding.codec = encoding.codec->decodes_as;
    if (encoding.codec != &rq_plain)
        encoding.option = 0;
    for (*kind = 0; *kind < RQ_PANEL_KINDS; ++*kind)
        if (rq_encoding_equal(encodings[*kind], encoding))
            return true;
    return false;
}

rq_encoding rq_panel_storage(rq_encoding encoding) {
    return find_kind(encoding, &(rq_panel_kind){0}) ? encoding : rq_plain_encoding(RQ_F32);
}

rq_panels rq_panels_for(rq_encoding encoding, size_t rows, size_t cols) {
    rq_panels panels = {.rows = rows, .cols = cols};
    find_kind(encoding, &panels.kind);
    panels.count = rq_ceil_div(rows, RQ_PANEL);
    panels.blocks = panels.group_blocks = rq_ceil_div(cols, RQ_BLOCK);
    if (encoding.codec->option_kind == RQ_GROUP_OPTION)
        panels.group_blocks = encoding.option / RQ_BLOCK;
    else if (panels.kind == RQ_PANEL_FP8)
        panels.group_blocks = RQ_FP8_BLOCK / RQ_BLOCK;
    panels.panel_bytes = rq_ceil_div(panels.blocks, panels.group_blocks) *
                             rq_panel_layouts[panels.kind].header_bytes +
                         panels.blocks * rq_panel_layouts[panels.kind].block_bytes;
    return panels;
}

struct place {
    size_t group;
    void *header;
    uint8_t *block;
};

static struct place place_of(const rq_panels *panels, size_t row, size_t block) {
    const size_t header_bytes = rq_panel_layouts[panels->kind].header_bytes;
    const size_t block_bytes = rq_panel_layouts[panels->kind].block_bytes;
    const size_t group = block / panels->group_blocks;
    uint8_t *header = panels->data + row / RQ_PANEL * panels->panel_bytes +
                      group * (header_bytes + panels->group_blocks * block_bytes);
    return (struct place){group, header,
                          header + header_bytes + block % panels->group_blocks * block_bytes};
}

/* Deals a row's `size` bytes out to its lane, `unit` bytes at a time. */
static inline void weave(uint8_t *block, size_t lane, const uint8_t *from, size_t size,
                         size_t unit) {
    for (size_t i = 0; i < size; i += unit)
        memcpy(block + i * RQ_PANEL + lane * unit, from + i, unit);
}

static inline size_t woven_at(size_t lane, size_t k) {
    return k / QUAD * QUAD * RQ_PANEL + lane * QUAD + k % QUAD;
}

static inline void weave_plane(uint8_t *plane, size_t lane, const uint32_t *quads, unsigned skipped,
                               unsigned bits) {
    const uint32_t mask = 0x01010101 * ((1U << bits) - 1);
    for (size_t i = 0; i < bits; i++) {
        uint32_t word = 0;
        for (size_t quad = i; quad < RQ_BLOCK / QUAD; quad += bits)
            word |= (quads[quad] >> skipped & mask) << (quad - i);
        memcpy(plane + woven_at(lane, i * QUAD), &word, QUAD);
    }
}

static inline void weave_planes(rq_panel_kind kind, uint8_t *block, size_t lane,
                                const uint8_t *stream) {
    const unsigned *planes = rq_panel_layouts[kind].planes;
    uint32_t quads[RQ_BLOCK / QUAD];
    rq_spread_block((uint8_t *)quads, stream, planes[0] + planes[1]);
    weave_plane(block, lane, quads, 0, planes[0]);
    weave_plane(block + planes[0] * QUAD * RQ_PANEL, lane, quads, planes[0], planes[1]);
}

static unsigned plane_bits(const uint8_t *plane, size_t lane, size_t k, size_t bits) {
    if (!bits)
        return 0;
    return plane[woven_at(lane, k % (QUAD * bits))] >> k / (QUAD * bits) * bits &
           ((1U << bits) - 1);
}

/* The kernels read a NaN code as a number, so it spoils its group's scale instead. */
static void pack_fp8(struct place at, size_t lane, const uint8_t *codes, float scale) {
    weave(at.block, lane, codes, RQ_BLOCK, 1);
    bool any_nan = isnan(*(float *)at.header);
    for (size_t k = 0; k < RQ_BLOCK; k++)
        any_nan |= (codes[k] & 0x7F) == 0x7F;
    *(float *)at.header = any_nan ? NAN : scale;
}

static void weave_signs(uint8_t *block, size_t lane, const uint8_t *signs) {
    uint32_t row, *columns = (uint32_t *)(block + RQ_BLOCK_VALUES);
    memcpy(&row, signs, sizeof row);
    for (size_t k = 0; k < RQ_BLOCK; k++)
        columns[k] |= (row >> k & 1) << lane;
}

static void pack_block(rq_panel_kind kind, struct place at, const rq_band *band, size_t row,
                       size_t block, const uint8_t *codes) {
    const size_t lane = row % RQ_PANEL;
    uint16_t *halves = at.header;
    switch (kind) {
    case RQ_PANEL_INT8:
        weave(at.block, lane, codes, RQ_BLOCK, QUAD);
        halves[lane] = rq_int8_scales(band, row)[at.group];
        break;
    case RQ_PANEL_INT3 ... RQ_PANEL_INT6:
        /* The usual kind gets a loop of its own, with constant widths. */
        if (kind == RQ_PANEL_INT4)
            weave_planes(RQ_PANEL_INT4, at.block, lane, codes);
        else
            weave_planes(kind, at.block, lane, codes);
        halves[lane] = rq_offset_grids(band, row)[2 * at.group];
        halves[RQ_PANEL + lane] = rq_offset_grids(band, row)[2 * at.group + 1];
        break;
    case RQ_PANEL_FP8:
        pack_fp8(at, lane, codes, rq_fp8_scales(band, row)[at.group]);
        break;
    case RQ_PANEL_UNARY:
        weave(at.block, lane, codes, RQ_BLOCK, 1);
        weave_signs(at.block, lane, rq_unary_signs(band, row) + block * (RQ_BLOCK / 8));
        ((float *)at.header)[lane] = *rq_unary_scale(band, row);
        break;
    case RQ_PANEL_BF16:
        weave(at.block, lane, codes, RQ_BLOCK * sizeof(uint16_t), QUAD);
        break;
    case RQ_PANEL_F32:
        weave(at.block, lane, codes, RQ_BLOCK * sizeof(float), sizeof(float));
        break;
    default:
        weave(at.block, lane, codes, RQ_BLOCK * sizeof(uint16_t), sizeof(uint16_t));
    }
}

void rq_panels_pack(const rq_panels *panels, const rq_band *band) {
    const size_t row_bytes = rq_part_of(band->encoding, 0, band->cols).row_bytes;
    const size_t step = rq_part_of(band->encoding, 0, RQ_BLOCK).row_bytes;
    for (size_t first = 0; first < band->rows; first += RQ_PANEL)
        for (size_t block = 0; block < panels->blocks; block++) {
            const struct place at = place_of(panels, band->first_row + first, block);
            const size_t left = row_bytes - block * step;
            uint8_t padded[RQ_BLOCK * sizeof(float)] = {0};
            for (size_t row = first; row < rq_min(first + RQ_PANEL, band->rows); row++) {
                const uint8_t *codes = (uint8_t *)band->parts[0] + row * row_bytes + block * step;
                pack_block(panels->kind, at, band, row, block,
                           left < step ? memcpy(padded, codes, left) : codes);
            }
        }
}

static float value_at(rq_panel_kind kind, struct place at, size_t lane, size_t k) {
    const uint16_t *halves = at.header;
    const size_t i = k * RQ_PANEL + lane;
    switch (kind) {
    case RQ_PANEL_INT8:
        return (float)(int8_t)at.block[woven_at(lane, k)] * rq_f16_to_float(halves[lane]);
    case RQ_PANEL_INT3 ... RQ_PANEL_INT6: {
        const unsigned *planes = rq_panel_layouts[kind].planes;
        const unsigned code = plane_bits(at.block, lane, k, planes[0]) |
                              plane_bits(at.block + planes[0] * QUAD * RQ_PANEL, lane, k, planes[1])
                                  << planes[0];
        return (float)code * rq_f16_to_float(halves[lane]) +
               rq_f16_to_float(halves[RQ_PANEL + lane]);
    }
    case RQ_PANEL_FP8:
        return rq_fp8_to_float(at.block[i]) * *(const float *)at.header;
    case RQ_PANEL_UNARY: {
        const float size = (float)at.block[i] * ((const float *)at.header)[lane];
        return ((const uint32_t *)(at.block + RQ_BLOCK_VALUES))[k] >> lane & 1 ? -size : size;
    }
    case RQ_PANEL_F16:
        return rq_f16_to_float(((const uint16_t *)at.block)[i]);
    case RQ_PANEL_BF16:
        return rq_bf16_to_float(*(const uint16_t *)(at.block + woven_at(lane, 2 * k)));
    default:
        return ((const float *)at.block)[i];
    }
}

void rq_panels_unpack_block(const rq_panels *panels, size_t row, size_t block,
                            float values[RQ_BLOCK]) {
    const struct place at = place_of(panels, row, block);
    for (size_t k = 0; k < RQ_BLOCK; k++)
        values[k] = value_at(panels->kind, at, row % RQ_PANEL, k);
}

void rq_panels_unpack_row(const rq_panels *panels, size_t row, float *values) {
    for (size_t block = 0, col = 0; block < panels->blocks; block++, col += RQ_BLOCK) {
        float unpacked[RQ_BLOCK];
        rq_panels_unpack_block(panels, row, block, unpacked);
        memcpy(values + col, unpacked, rq_min(RQ_BLOCK, panels->cols - col) * sizeof(float));
    }
}
