/* The kernels that write GGUF's types, for any number of lanes. A type gives only its row. */
#pragma once

#include "quant/gguf/block_fit.h"

/* Lanes past `count` repeat the last block. */
static inline void load_blocks(struct blocks *blocks, const float *values, size_t count) {
    const size_t size = blocks->type->values;
    for (size_t k = 0; k < size; k += LANES) {
        vf square[LANES];
        for (size_t lane = 0; lane < LANES; lane++)
            square[lane] = vf_load(values + rq_min(lane, count - 1) * size + k);
        vf_transpose(square);
        memcpy(blocks->x + k, square, sizeof square);
    }
}

/* Finds the codes for a block's other fields, and packs them all. */
static inline void write_block(const rq_gguf_type *type, const struct levels *levels,
                               rq_gguf_fields *fields, const float *values, uint8_t *bytes) {
    uint8_t codes[RQ_GGUF_MAX_BLOCK];
    const size_t size = type->lattice.group;
    for (size_t g = 0, k = 0; k < type->values; g++) {
        const float inverse = rq_inverse(fields->d * (float)fields->multiples[g]);
        const float min = fields->dmin * (float)fields->mins[g];
        const struct ruler ruler = {vf_splat(inverse), vf_splat(min * inverse)};
        for (; k < (g + 1) * size; k += LANES)
            vi_store_low_bytes(codes + k,
                               code_at(levels, place_of(levels, ruler, vf_load(values + k))));
    }
    fields->codes = codes;
    type->pack(fields, bytes);
}

static inline rq_gguf_fields fields_in_lane(const struct choice *choice, size_t groups,
                                            size_t lane) {
    rq_gguf_fields fields = {.d = choice->scales.unit[lane], .dmin = choice->mins.unit[lane]};
    for (size_t g = 0; g < groups; g++) {
        fields.multiples[g] = (int8_t)choice->scales.multiples[g][lane];
        fields.mins[g] = (int8_t)choice->mins.multiples[g][lane];
    }
    return fields;
}

/* Rows hold whole blocks, so a band is one run of them. */
static inline void encode(const rq_band *band, const float *values, rq_method method) {
    const rq_gguf_type *type = band->encoding.codec->gguf;
    struct blocks blocks;
    blocks.type = type;
    blocks.levels = levels_of(type);
    blocks.group_count = type->values / type->lattice.group;

    uint8_t *bytes = band->parts[0];
    for (size_t left = band->rows * band->cols / type->values; left;) {
        const size_t count = rq_min(LANES, left);
        struct choice choice;
        load_blocks(&blocks, values, count);
        fit_blocks(&blocks, method, &choice);
        for (size_t lane = 0; lane < count; lane++, values += type->values, bytes += type->bytes) {
            rq_gguf_fields fields = fields_in_lane(&choice, blocks.group_count, lane);
            write_block(type, &blocks.levels, &fields, values, bytes);
        }
        left -= count;
    }
}

/* Only a type whose block is one group has `set_grid`, and so comes here. */
static inline void round_span(const rq_band *band, rq_span span, const float *values) {
    const rq_gguf_type *type = band->encoding.codec->gguf;
    const struct levels levels = levels_of(type);
    for (size_t k = span.begin; k < span.end; k += type->values) {
        uint8_t *bytes = rq_gguf_block_at(band, span.row, k);
        rq_gguf_block block;
        type->unpack(bytes, &block);
        rq_gguf_fields fields = {.d = block.scales[0], .multiples = {1}, .mins = {1}};
        fields.dmin = levels.has_min ? -block.offsets[0] : 0;
        write_block(type, &levels, &fields, values + k, bytes);
    }
}
