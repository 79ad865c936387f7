#include "quant/gguf/gguf.h"

#include "quant/gguf/unpack.h"

/* clang-format off */
static const rq_gguf_type types[RQ_GGUF_TYPE_COUNT] = {
    [0]  = {"F32",  1, 4, .dtype = RQ_F32},
    [1]  = {"F16",  1, 2, .dtype = RQ_F16},
    [30] = {"BF16", 1, 2, .dtype = RQ_BF16},
    [28] = {"F64",  1, 8, .dtype = RQ_F64},
    [24] = {"I8",   1, 1, .dtype = RQ_I8},
    [25] = {"I16",  1, 2, .dtype = RQ_I16},
    [26] = {"I32",  1, 4, .dtype = RQ_I32},
    [27] = {"I64",  1, 8, .dtype = RQ_I64},

    [41] = {"Q1_0",    128, 18,  rq_unpack_q1_0,    .lattice = {128, 2, RQ_SIGNED}},
    [42] = {"Q2_0",    64,  18,  rq_unpack_q2_0,    .lattice = {64,  3, RQ_SIGNED}},
    [2]  = {"Q4_0",    32,  18,  rq_unpack_q4_0,    .lattice = {32,  4, RQ_SIGNED}},
    [3]  = {"Q4_1",    32,  20,  rq_unpack_q4_1,    .lattice = {32,  4, RQ_OFFSET}},
    [6]  = {"Q5_0",    32,  22,  rq_unpack_q5_0,    .lattice = {32,  5, RQ_SIGNED}},
    [7]  = {"Q5_1",    32,  24,  rq_unpack_q5_1,    .lattice = {32,  5, RQ_OFFSET}},
    [8]  = {"Q8_0",    32,  34,  rq_unpack_q8_0,    .lattice = {32,  8, RQ_SIGNED}},
    [9]  = {"Q8_1",    32,  36,  rq_unpack_q8_1,    .lattice = {32,  8, RQ_SIGNED}},
    [34] = {"TQ1_0",   256, 54,  rq_unpack_tq1_0,   .lattice = {256, 2, RQ_SIGNED}},
    [35] = {"TQ2_0",   256, 66,  rq_unpack_tq2_0,   .lattice = {256, 3, RQ_SIGNED}},

    [10] = {"Q2_K",    256, 84,  rq_unpack_q2_k,    .lattice = {16,  0, RQ_OFFSET}},
    [11] = {"Q3_K",    256, 110, rq_unpack_q3_k,    .lattice = {16,  0, RQ_SIGNED}},
    [12] = {"Q4_K",    256, 144, rq_unpack_q4_k,    .lattice = {32,  0, RQ_OFFSET}},
    [13] = {"Q5_K",    256, 176, rq_unpack_q5_k,    .lattice = {32,  0, RQ_OFFSET}},
    [14] = {"Q6_K",    256, 210, rq_unpack_q6_k,    .lattice = {16,  0, RQ_SIGNED}},
    [15] = {"Q8_K",    256, 292, rq_unpack_q8_k,    .lattice = {256, 0, RQ_SIGNED}},

    [19] = {"IQ1_S",   256, 50,  rq_unpack_iq1_s,   .lattice = {32,  0, RQ_SIGNED}},
    [29] = {"IQ1_M",   256, 56,  rq_unpack_iq1_m,   .lattice = {16,  0, RQ_SIGNED}},
    [16] = {"IQ2_XXS", 256, 66,  rq_unpack_iq2_xxs, .lattice = {32,  0, RQ_SIGNED}},
    [17] = {"IQ2_XS",  256, 74,  rq_unpack_iq2_xs,  .lattice = {16,  0, RQ_SIGNED}},
    [22] = {"IQ2_S",   256, 82,  rq_unpack_iq2_s,   .lattice = {16,  0, RQ_SIGNED}},
    [18] = {"IQ3_XXS", 256, 98,  rq_unpack_iq3_xxs, .lattice = {32,  0, RQ_SIGNED}},
    [21] = {"IQ3_S",   256, 110, rq_unpack_iq3_s,   .lattice = {32,  0, RQ_SIGNED}},

    [20] = {"IQ4_NL",  32,  18,  rq_unpack_iq4_nl,  {32, 8, RQ_SIGNED}, .levels = rq_iq4_levels},
    [23] = {"IQ4_XS",  256, 136, rq_unpack_iq4_xs,  {32, 0, RQ_SIGNED}, .levels = rq_iq4_levels},
    [39] = {"MXFP4",   32,  17,  rq_unpack_mxfp4,   {32, 5, RQ_SIGNED}, .levels = rq_doubled_e2m1},
    [40] = {"NVFP4",   64,  36,  rq_unpack_nvfp4,   {16, 5, RQ_SIGNED}, .levels = rq_doubled_e2m1},
};
/* clang-format on */

const rq_gguf_type *rq_gguf_type_of(unsigned id) {
    return id < RQ_GGUF_TYPE_COUNT && types[id].name ? &types[id] : NULL;
}

rq_encoding rq_gguf_encoding(unsigned id) {
    return types[id].unpack ? (rq_encoding){&rq_gguf, id} : rq_plain_encoding(types[id].dtype);
}

unsigned rq_gguf_id_of(rq_encoding encoding) {
    unsigned id = 0;
    while (!types[id].name || !rq_encoding_equal(rq_gguf_encoding(id), encoding))
        id++;
    return id;
}

size_t rq_gguf_block_values(rq_encoding encoding) {
    return encoding.codec == &rq_gguf ? types[encoding.option].values : 1;
}

/* Rows are whole blocks, so spans are too. */
static void decode(const rq_band *band, rq_span span, float *values) {
    const rq_gguf_type *type = &types[band->encoding.option];
    rq_gguf_block block;
    for (size_t k = span.begin; k < span.end; k += type->values) {
        type->unpack(rq_gguf_block_at(band, type, span.row, k), &block);
        for (size_t i = 0; i < type->values; i++) {
            const size_t group = i / type->lattice.group;
            const int level = type->levels ? type->levels[block.codes[i]] : block.codes[i];
            values[k + i] = (float)level * block.scales[group];
            if (type->lattice.anchor == RQ_OFFSET)
                values[k + i] += block.offsets[group];
        }
    }
}

static rq_lattice lattice(unsigned id) {
    return types[id].lattice;
}

static rq_grid grid_at(const rq_band *band, size_t row, size_t col) {
    const rq_gguf_type *type = &types[band->encoding.option];
    rq_gguf_block block;
    type->unpack(rq_gguf_block_at(band, type, row, col), &block);
    const size_t group = col % type->values / type->lattice.group;
    const float scale = block.scales[group];
    if (type->lattice.anchor == RQ_OFFSET)
        return (rq_grid){scale, block.offsets[group]};
    return (rq_grid){scale, -(float)(1 << (type->lattice.bits - 1)) * scale};
}

static const rq_kernels reference = {.decode = decode};

const rq_codec rq_gguf = {
    .name = "gguf",
    .option_kind = RQ_GGUF_OPTION,
    .parts = {{".blocks", RQ_U8, RQ_GGUF_BLOCKS, 0}},
    .kernels = RQ_VARIANTS(&reference, &rq_gguf),
    .lattice = lattice,
    .grid = grid_at,
};
