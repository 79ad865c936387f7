#include "runtime/cpu/panels.h"

#include "quant/fp4/fp4.h"
#include "quant/gguf/bits.h"
#include "quant/trellis/rotation.h"

static bool find_gguf_kind(const rq_gguf_type *type, rq_panel_kind *kind) {
    static const char *const names[RQ_PANEL_KINDS] = {
        [RQ_PANEL_INT4] = "Q4_1",     [RQ_PANEL_INT5] = "Q5_1", [RQ_PANEL_INT8] = "Q8_0",
        [RQ_PANEL_Q4_0] = "Q4_0",     [RQ_PANEL_Q5_0] = "Q5_0", [RQ_PANEL_IQ4_NL] = "IQ4_NL",
        [RQ_PANEL_IQ4_XS] = "IQ4_XS", [RQ_PANEL_Q2_K] = "Q2_K", [RQ_PANEL_Q3_K] = "Q3_K",
        [RQ_PANEL_Q4_K] = "Q4_K",     [RQ_PANEL_Q5_K] = "Q5_K", [RQ_PANEL_Q6_K] = "Q6_K",
    };
    for (*kind = 0; *kind < RQ_PANEL_KINDS; ++*kind)
        if (names[*kind] && strcmp(names[*kind], type->name) == 0)
            return true;
    return false;
}

/* False where an encoding has no kind of its own. */
static bool find_kind(rq_encoding encoding, rq_panel_kind *kind) {
    static const rq_encoding encodings[RQ_PANEL_KINDS] = {
        [RQ_PANEL_INT3] = {&rq_int3, 0},
        [RQ_PANEL_INT4] = {&rq_int4, 0},
        [RQ_PANEL_INT5] = {&rq_int5, 0},
        [RQ_PANEL_INT6] = {&rq_int6, 0},
        [RQ_PANEL_INT8] = {&rq_int8, 0},
        [RQ_PANEL_FP8] = {&rq_fp8, 0},
        [RQ_PANEL_UNARY] = {&rq_unary, 0},
        [RQ_PANEL_F16] = {&rq_plain, RQ_F16},
        [RQ_PANEL_BF16] = {&rq_plain, RQ_BF16},
        [RQ_PANEL_F32] = {&rq_plain, RQ_F32},
        [RQ_PANEL_NVFP4] = {&rq_nvfp4, 0},
        [RQ_PANEL_MXFP4] = {&rq_mxfp4, 0},
        [RQ_PANEL_FP8_ROWS] = {&rq_fp8_channel, 0},
        [RQ_PANEL_UINT8] = {&rq_int8_offset, 0},
    };
    *kind = RQ_PANEL_TRELLIS;
    if (encoding.codec->trellis)
        return true;
    if (encoding.codec->gguf)
        return find_gguf_kind(encoding.codec->gguf, kind);
    *kind = RQ_PANEL_UNARY5;
    if (encoding.codec == &rq_unary && encoding.option < (unsigned)rq_panel_middle_code(*kind))
        return true;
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
    rq_panels panels = {.rows = rows, .cols = cols, .trellis = encoding.codec->trellis};
    find_kind(encoding, &panels.kind);
    panels.count = rq_ceil_div(rows, RQ_PANEL);
    panels.blocks = panels.group_blocks =
        rq_round_up(cols, panels.trellis ? RQ_STREAM : RQ_BLOCK) / RQ_BLOCK;
    if (encoding.codec->option_kind == RQ_GROUP_OPTION)
        panels.group_blocks = encoding.option / RQ_BLOCK;
    else if (encoding.codec->gguf)
        panels.group_blocks = encoding.codec->block / RQ_BLOCK;
    else if (panels.kind == RQ_PANEL_UNARY5) /* a batch unpacks whole groups, so scales repeat */
        panels.group_blocks = 2 * RQ_SUPER_BLOCK / RQ_BLOCK;
    else if (panels.kind == RQ_PANEL_FP8)
        panels.group_blocks = RQ_FP8_BLOCK / RQ_BLOCK;
    else if (rq_panel_is_fp4(panels.kind)) /* so that a header is a cache line */
        panels.group_blocks = 2 * encoding.codec->block / RQ_BLOCK;
    panels.panel_bytes = rq_ceil_div(panels.blocks, panels.group_blocks) *
                             rq_panel_layouts[panels.kind].header_bytes +
                         panels.blocks * rq_panel_layouts[panels.kind].block_bytes *
                             (panels.trellis ? panels.trellis->bits : 1);
    if (rq_panel_is_fp4(panels.kind))
        panels.panel_bytes += RQ_PANEL * sizeof(float);
    return panels;
}

rq_panel_place rq_panels_place(const rq_panels *panels, size_t row, size_t block) {
    const size_t header_bytes = rq_panel_layouts[panels->kind].header_bytes;
    const size_t block_bytes = rq_panel_layouts[panels->kind].block_bytes;
    const size_t group = block / panels->group_blocks, index = block % panels->group_blocks;
    uint8_t *header = panels->data + row / RQ_PANEL * panels->panel_bytes +
                      group * (header_bytes + panels->group_blocks * block_bytes);
    return (rq_panel_place){group, index, header, header + header_bytes + index * block_bytes};
}

static unsigned plane_bits(const uint8_t *plane, size_t lane, size_t k, size_t bits) {
    if (!bits)
        return 0;
    return plane[rq_woven_at(lane, k % (RQ_QUAD * bits))] >> k / (RQ_QUAD * bits) * bits &
           ((1U << bits) - 1);
}

static int level_at(rq_panel_kind kind, const uint8_t *block, size_t lane, size_t k) {
    const unsigned *planes = rq_panel_layouts[kind].planes;
    if (!planes[0])
        return (int8_t)block[rq_woven_at(lane, k)] + (kind == RQ_PANEL_UINT8 ? 128 : 0);
    const unsigned code = plane_bits(block, lane, k, planes[0]) |
                          plane_bits(block + planes[0] * RQ_QUAD * RQ_PANEL, lane, k, planes[1])
                              << planes[0];
    return rq_panel_layouts[kind].levels == RQ_LEVELS_IQ4 ? rq_iq4_levels[code]
                                                          : (int)code - rq_panel_middle_code(kind);
}

/* A run's scale (0) or offset (1). */
static float grid_at(rq_panel_kind kind, const void *header, size_t lane, size_t run,
                     size_t which) {
    const unsigned *planes = rq_panel_layouts[kind].multiple_planes;
    if (kind == RQ_PANEL_UNARY5)
        return ((const float *)header)[lane];
    const float unit = rq_f16_to_float(((const uint16_t *)header)[which * RQ_PANEL + lane]);
    if (!planes[0])
        return unit;
    int multiple = rq_panel_lowest_multiple(kind);
    for (size_t plane = 0; plane < 2 && planes[plane]; plane++) {
        const rq_panel_field field = rq_panel_multiple(kind, plane, run, which);
        const int byte = ((const uint8_t *)header)[field.at + lane];
        multiple += (byte >> field.shift & ((1 << field.bits) - 1)) << plane * planes[0];
    }
    return unit * (float)multiple;
}

static void unpack_integers(rq_panel_kind kind, rq_panel_place at, size_t lane, float *values) {
    const size_t runs = rq_panel_layouts[kind].runs, size = RQ_BLOCK / runs;
    for (size_t r = 0, run = at.index * runs; r < runs; r++, run++) {
        const float scale = grid_at(kind, at.header, lane, run, 0);
        /* Adding −0 changes nothing, not even the sign of a zero. */
        const float offset =
            rq_panel_has_offset(kind) ? grid_at(kind, at.header, lane, run, 1) : -0.0f;
        for (size_t k = r * size; k < (r + 1) * size; k++)
            values[k] = (float)level_at(kind, at.block, lane, k) * scale + offset;
    }
}

static void unpack_fp4(rq_panel_kind kind, rq_panel_place at, size_t lane, float global,
                       float *values) {
    const size_t runs = rq_panel_layouts[kind].runs, size = RQ_BLOCK / runs;
    for (size_t r = 0, run = at.index * runs; r < runs; r++, run++) {
        const uint8_t code = ((const uint8_t *)at.header)[run * RQ_PANEL + lane];
        const float scale =
            (kind == RQ_PANEL_NVFP4 ? rq_fp8_to_float(code) : rq_e8m0_to_float(code)) / global;
        for (size_t k = r * size; k < (r + 1) * size; k++)
            values[k] = rq_fp4_values[plane_bits(at.block, lane, k, 4)] * scale;
    }
}

/* Without its outer scale. */
static float float_at(rq_panel_kind kind, rq_panel_place at, size_t lane, size_t k) {
    const size_t i = k * RQ_PANEL + lane;
    switch (kind) {
    case RQ_PANEL_FP8:
    case RQ_PANEL_FP8_ROWS:
        return rq_fp8_to_float(at.block[i]);
    case RQ_PANEL_UNARY: {
        const float size = at.block[i];
        return ((const uint32_t *)(at.block + RQ_BLOCK_VALUES))[k] >> lane & 1 ? -size : size;
    }
    case RQ_PANEL_BYTES:
        return (int8_t)at.block[i];
    case RQ_PANEL_F16:
        return rq_f16_to_float(((const uint16_t *)at.block)[i]);
    case RQ_PANEL_BF16:
        return rq_bf16_to_float(*(const uint16_t *)(at.block + rq_woven_at(lane, 2 * k)));
    default:
        return ((const float *)at.block)[i];
    }
}

static void unpack_stream(const rq_panels *panels, size_t row, size_t stream, size_t count,
                          float *levels) {
    const size_t size = rq_stream_words(panels->trellis->bits);
    uint32_t words[RQ_MAX_STREAM_WORDS];
    for (size_t i = 0; i < size; i++)
        words[i] = *rq_panel_word(panels, row, stream * size + i);
    rq_stream_levels(panels->trellis, words, count, levels);
}

static void unpack_rotated_block(const rq_panels *panels, size_t row, size_t col, float *values) {
    float levels[RQ_STREAM];
    unpack_stream(panels, row, col / RQ_STREAM, RQ_STREAM, levels);
    for (size_t k = 0; k < RQ_BLOCK; k++)
        values[k] = levels[col % RQ_STREAM + k] * *rq_panel_row_scale(panels, row);
}

static void unpack_trellis_row(const rq_panels *panels, size_t row, float *values) {
    const size_t cols = panels->cols;
    for (size_t k = 0; k < cols; k += RQ_STREAM)
        unpack_stream(panels, row, k / RQ_STREAM, rq_min(RQ_STREAM, cols - k), values + k);
    rq_unrotate(values, cols, rq_isa_best());
    const float scale = *rq_panel_row_scale(panels, row), *scales = rq_panels_column_scales(panels);
    for (size_t k = 0; k < cols; k++)
        values[k] = values[k] * scale * scales[k];
}

static void unpack(const rq_panels *panels, size_t row, size_t block, bool with_outer_scale,
                   float *values) {
    const rq_panel_place at = rq_panels_place(panels, row, block);
    const rq_panel_kind kind = panels->kind;
    const size_t lane = row % RQ_PANEL;
    if (rq_panel_is_fp4(kind)) {
        unpack_fp4(kind, at, lane, rq_panel_globals(panels, row / RQ_PANEL)[lane], values);
    } else if (rq_panel_is_integer(kind)) {
        unpack_integers(kind, at, lane, values);
    } else {
        const float scale = with_outer_scale ? rq_panel_outer_scale(kind, at.header, lane) : 1;
        for (size_t k = 0; k < RQ_BLOCK; k++)
            values[k] = float_at(kind, at, lane, k) * scale;
    }
}

void rq_panels_unpack_inner(const rq_panels *panels, size_t row, size_t block,
                            float values[RQ_BLOCK]) {
    unpack(panels, row, block, false, values);
}

void rq_panels_unpack_block(const rq_panels *panels, size_t row, size_t block,
                            float values[RQ_BLOCK]) {
    if (panels->trellis)
        unpack_rotated_block(panels, row, block * RQ_BLOCK, values);
    else
        unpack(panels, row, block, true, values);
}

void rq_panels_unpack_row(const rq_panels *panels, size_t row, float *values) {
    if (panels->trellis) {
        unpack_trellis_row(panels, row, values);
        return;
    }
    for (size_t block = 0, col = 0; block < panels->blocks; block++, col += RQ_BLOCK) {
        float unpacked[RQ_BLOCK];
        rq_panels_unpack_block(panels, row, block, unpacked);
        memcpy(values + col, unpacked, rq_min(RQ_BLOCK, panels->cols - col) * sizeof(float));
    }
}
