/* The reference encoder of every GGUF type that has one. */
#include "quant/gguf/gguf.h"

static int nearest_code(const rq_gguf_type *type, float level) {
    if (!type->codebook)
        return (int)rq_nearest_code(level - (float)rq_gguf_level(type, 0), 0,
                                    (float)type->levels - 1);
    int code = 0;
    while (code < 15 && 2 * level > (float)(type->codebook[code] + type->codebook[code + 1]))
        code++;
    return code;
}

static void encode_block(const rq_gguf_type *type, const float *values, uint8_t *bytes) {
    const size_t size = type->lattice.group, groups = type->values / size;
    const bool has_offset = type->lattice.anchor == RQ_OFFSET;
    const float top = type->highest_multiple ? (float)type->highest_multiple : 1;
    float scales[16], mins[16] = {0}, widest = 0, deepest = 0;
    for (size_t g = 0; g < groups; g++) {
        float low, high;
        rq_extremes(values + g * size, size, &low, &high);
        mins[g] = !has_offset ? 0 : groups > 1 ? fmaxf(-low, 0) : -low;
        scales[g] = has_offset ? (high + mins[g]) / (float)(type->levels - 1)
                               : (-low > high ? low : high) / (float)rq_gguf_level(type, 0);
        widest = fabsf(scales[g]) > fabsf(widest) ? scales[g] : widest;
        deepest = fabsf(mins[g]) > fabsf(deepest) ? mins[g] : deepest;
    }
    uint8_t codes[RQ_GGUF_MAX_BLOCK];
    rq_gguf_fields fields = {rq_round_to_f16(widest / top), rq_round_to_f16(deepest / top),
                             .codes = codes};
    for (size_t g = 0; g < groups; g++) {
        const float multiple =
            rq_nearest_code(scales[g] * rq_inverse(fields.d), (float)type->lowest_multiple, top);
        const float min = rq_nearest_code(mins[g] * rq_inverse(fields.dmin), 0, top);
        fields.multiples[g] = (int8_t)multiple;
        fields.mins[g] = (int8_t)min;
        for (size_t i = g * size; i < (g + 1) * size; i++)
            codes[i] = (uint8_t)nearest_code(type, (values[i] + fields.dmin * min) *
                                                       rq_inverse(fields.d * multiple));
    }
    type->pack(&fields, bytes);
}

static void round_span(const rq_band *band, rq_span span, const float *values) {
    const rq_gguf_type *type = band->encoding.codec->gguf;
    for (size_t k = span.begin; k < span.end; k += type->values)
        encode_block(type, values + k, rq_gguf_block_at(band, span.row, k));
}

const rq_kernels rq_gguf_encoder = {.decode = rq_gguf_decode, .round = round_span};
