#include "quant/gguf/rounder/rounder.h"

#include "quant/gguf/gguf.h"

static const rq_rounder *steps(const rq_row_block *block) {
    static const rq_rounder *const variants[] = RQ_VARIANTS(&rq_gguf_steps, &rq_gguf_steps);
    return variants[block->isa];
}

static void fit(const rq_row_block *block, size_t first, size_t count, const rq_lanes *values,
                const float *weights) {
    steps(block)->fit(block, first, count, values, weights);
}

static void round_column(const rq_row_block *block, size_t col, rq_lanes *values) {
    steps(block)->round(block, col, values);
}

static void refit(const rq_row_block *block, const rq_local_loss *loss) {
    steps(block)->refit(block, loss);
}

static float largest(rq_encoding encoding) {
    const rq_gguf_type *type = encoding.codec->gguf;
    const int level = type->lattice.anchor == RQ_OFFSET ? 1 : -rq_gguf_level(type, 0);
    return RQ_F16_MAX * (float)level * (float)rq_max((size_t)type->highest_multiple, 1);
}

static void store_block(const rq_row_block *block, size_t row, size_t first,
                        const uint8_t *code_of_level) {
    const rq_gguf_type *type = block->band.encoding.codec->gguf;
    const rq_gguf_lanes *lanes = rq_gguf_lanes_at(block, first);
    uint8_t codes[RQ_GGUF_MAX_BLOCK];
    rq_gguf_fields fields = {lanes->d[row], lanes->dmin[row], .codes = codes};
    for (size_t g = 0; g * block->group < type->values; g++) {
        fields.multiples[g] = (int8_t)rintf(lanes[g].scale[row] * rq_inverse(fields.d));
        fields.mins[g] = (int8_t)rintf(lanes[g].min[row] * rq_inverse(fields.dmin));
    }
    for (size_t k = 0; k < type->values; k++)
        codes[k] = code_of_level[(uint8_t)(int)block->codes[first + k][row]];
    type->pack(&fields, rq_gguf_block_at(&block->band, row, first));
}

static void store(const rq_row_block *block) {
    const rq_gguf_type *type = block->band.encoding.codec->gguf;
    uint8_t code_of_level[256] = {0};
    for (unsigned code = 0; code < type->levels; code++)
        code_of_level[(uint8_t)rq_gguf_level(type, (int)code)] = (uint8_t)code;
    for (size_t first = 0; first < block->band.cols; first += type->values)
        for (size_t row = 0; row < block->band.rows; row++)
            store_block(block, row, first, code_of_level);
}

#define ROUNDER(block_values)                                                             \
    {                                                                                     \
        .fit_cols = (block_values), .round_cols = 1,                                      \
        .scales_per_group = sizeof(rq_gguf_lanes) / sizeof(rq_lanes), .largest = largest, \
        .fit = fit, .round = round_column, .refit = refit, .store = store                 \
    }

const rq_rounder rq_gguf_rounder_32 = ROUNDER(32), rq_gguf_rounder_256 = ROUNDER(256);
