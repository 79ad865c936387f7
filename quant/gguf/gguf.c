#include "quant/gguf/gguf.h"

/* clang-format off */
static const rq_gguf_type plain_types[] = {
    {"F32",  1, 4, .id = 0,  .dtype = RQ_F32},
    {"F16",  1, 2, .id = 1,  .dtype = RQ_F16,  .file_type = 1},
    {"BF16", 1, 2, .id = 30, .dtype = RQ_BF16, .file_type = 32},
    {"F64",  1, 8, .id = 28, .dtype = RQ_F64},
    {"I8",   1, 1, .id = 24, .dtype = RQ_I8},
    {"I16",  1, 2, .id = 25, .dtype = RQ_I16},
    {"I32",  1, 4, .id = 26, .dtype = RQ_I32},
    {"I64",  1, 8, .id = 27, .dtype = RQ_I64},
};
/* clang-format on */

static const rq_codec *codec_of(unsigned id) {
    const rq_codec *const *codec = rq_codecs;
    while (*codec && !((*codec)->gguf && (*codec)->gguf->id == id))
        codec++;
    return *codec;
}

const rq_gguf_type *rq_gguf_type_of(unsigned id) {
    for (size_t i = 0; i < RQ_COUNT(plain_types); i++)
        if (plain_types[i].id == id)
            return &plain_types[i];
    const rq_codec *codec = codec_of(id);
    return codec ? codec->gguf : NULL;
}

rq_encoding rq_gguf_encoding(unsigned id) {
    const rq_codec *codec = codec_of(id);
    return codec ? (rq_encoding){codec, 0} : rq_plain_encoding(rq_gguf_type_of(id)->dtype);
}

unsigned rq_gguf_id_of(rq_encoding encoding) {
    if (encoding.codec->gguf)
        return encoding.codec->gguf->id;
    const rq_gguf_type *type = plain_types;
    while (type->dtype != encoding.option)
        type++;
    return type->id;
}

const rq_gguf_type *rq_gguf_type_for_codes(unsigned levels, bool centred, size_t run) {
    const rq_gguf_type *best = NULL;
    for (const rq_codec *const *codec = rq_codecs; *codec; codec++) {
        const rq_gguf_type *type = (*codec)->gguf;
        if (!type || !type->pack || type->codebook || type->highest_multiple ||
            type->levels < levels || run % type->values ||
            centred != (type->lattice.anchor == RQ_SIGNED))
            continue;
        if (!best || type->bytes * best->values < best->bytes * type->values)
            best = type;
    }
    return best;
}

/* Rows are whole blocks, so spans are too. */
void rq_gguf_decode(const rq_band *band, rq_span span, float *values) {
    const rq_gguf_type *type = band->encoding.codec->gguf;
    rq_gguf_block block;
    for (size_t k = span.begin; k < span.end; k += type->values) {
        type->unpack(rq_gguf_block_at(band, span.row, k), &block);
        for (size_t i = 0; i < type->values; i++) {
            const size_t group = i / type->lattice.group;
            const int level = type->codebook ? type->codebook[block.codes[i]] : block.codes[i];
            values[k + i] = (float)level * block.scales[group];
            if (type->lattice.anchor == RQ_OFFSET)
                values[k + i] += block.offsets[group];
        }
    }
}

rq_lattice rq_gguf_lattice(rq_encoding encoding) {
    return encoding.codec->gguf->lattice;
}

rq_grid rq_gguf_grid(const rq_band *band, size_t row, size_t col) {
    const rq_gguf_type *type = band->encoding.codec->gguf;
    rq_gguf_block block;
    type->unpack(rq_gguf_block_at(band, row, col), &block);
    const size_t group = col % type->values / type->lattice.group;
    const float scale = block.scales[group];
    if (type->lattice.anchor == RQ_OFFSET)
        return (rq_grid){scale, block.offsets[group]};
    return (rq_grid){scale, -(float)(1 << (type->lattice.bits - 1)) * scale};
}

void rq_gguf_set_grid(const rq_band *band, size_t row, size_t col, rq_grid grid) {
    static const uint8_t codes[RQ_GGUF_MAX_BLOCK];
    const rq_gguf_fields fields = {.d = grid.scale, .dmin = -grid.lowest, .codes = codes};
    band->encoding.codec->gguf->pack(&fields, rq_gguf_block_at(band, row, col));
}

const rq_kernels rq_gguf_reference = {.decode = rq_gguf_decode};
