#include "quant/gguf/encoder.h"

static void decode(const rq_band *band, rq_span span, float *values) {
    const rq_gguf_type type = *band->encoding.codec->gguf;
    const uint8_t *bytes = rq_gguf_block_at(band, span.row, 0);
    const int group_shift = __builtin_ctzl(type.lattice.group);

    /* Adding −0 changes nothing, not even the sign of a zero. */
    rq_gguf_block block;
    for (size_t group = 0; group < RQ_COUNT(block.offsets); group++)
        block.offsets[group] = -0.0f;

    for (size_t k = 0; k < span.end; k += type.values, bytes += type.bytes) {
        type.unpack(bytes, &block);
        if (type.codebook)
            for (size_t i = 0; i < type.values; i += 16)
                look_up_16_bytes(block.codes + i, type.codebook);
        for (size_t i = 0; i < type.values; i += LANES) {
            const vf levels = vf_from_int(vi_load_i8(block.codes + i));
            const size_t group = i >> group_shift;
            vf_store(values + k + i, levels * block.scales[group] + block.offsets[group]);
        }
    }
}

const rq_kernels RQ_SIMD(rq_gguf) = {.decode = decode, .round = round_span, .encode = encode};
