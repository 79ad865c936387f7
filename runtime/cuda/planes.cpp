#include "runtime/cuda/planes.h"

#include <cstring>

namespace rq {

constexpr unsigned chunk_codes = 32, max_code_bits = 8;

static void append(uint8_t *&to, const void *from, size_t bytes) {
    memcpy(to, from, bytes);
    to += bytes;
}

static void append_multiples(uint8_t *&to, const rq_gguf_type &type, const rq_gpu_blocks &layout,
                             const rq_gguf_block &block) {
    for (size_t group = 0; layout.group_bytes && group < type.values / type.lattice.group;
         group++) {
        int fields = int(block.scales[group]);
        if (type.lattice.anchor == RQ_OFFSET)
            fields |= int(-block.offsets[group]) << 4 * layout.group_bytes;
        append(to, &fields, layout.group_bytes);
    }
}

/* Signed codes keep their low bits. `flipped` changes the top one, which counts them from zero. */
static void pack_lanes(const int8_t *codes, unsigned bits, bool flipped, uint32_t *words) {
    constexpr uint32_t each = 0x01010101;
    memset(words, 0, bits * sizeof *words);
    for (unsigned at = 0; at < 8 * bits; at += bits, codes += 4) {
        uint32_t quad;
        memcpy(&quad, codes, sizeof quad);
        quad = (quad & ((1u << bits) - 1) * each) ^ flipped * (each << (bits - 1));
        const unsigned room = 8 - at % 8;
        const uint32_t fitting = quad & ((1u << room) - 1) * each;
        words[at / 8] |= fitting << at % 8;
        if (room < bits)
            words[at / 8 + 1] = (quad ^ fitting) >> room;
    }
}

/* Eight codes at a time close the gaps in their pairs, then in their fours, then in the middle. */
static void pack_stream(const int8_t *codes, unsigned bits, uint32_t *words) {
    auto *to = reinterpret_cast<uint8_t *>(words);
    for (unsigned first = 0; first < chunk_codes; first += 8, to += bits) {
        uint64_t x;
        memcpy(&x, codes + first, sizeof x);
        x = (x & 0x00FF00FF00FF00FF) | (x & 0xFF00FF00FF00FF00) >> (8 - bits);
        x = (x & 0x0000FFFF0000FFFF) | (x & 0xFFFF0000FFFF0000) >> 2 * (8 - bits);
        x = (x & 0x00000000FFFFFFFF) | (x & 0xFFFFFFFF00000000) >> 4 * (8 - bits);
        memcpy(to, &x, sizeof x);
    }
}

void part_into_planes(const rq_band &band, const rq_gpu_blocks &layout, void *const *parts) {
    const rq_gguf_type &type = *band.encoding.codec->gguf;
    /* Q4_0 and Q5_0 take the codes of Q4_K and Q5_K, which have no sign. */
    const bool flipped = type.lattice.anchor == RQ_SIGNED && type.values == chunk_codes;
    auto *heads = static_cast<uint8_t *>(parts[0]), *scales = static_cast<uint8_t *>(parts[1]),
         *tails = static_cast<uint8_t *>(parts[2]);
    const auto *stored = static_cast<const uint8_t *>(band.parts[0]);
    for (size_t left = band.rows * band.cols; left; left -= type.values, stored += type.bytes) {
        rq_gguf_block block;
        rq_gguf_unpack_multiples(&type, stored, &block);
        append(scales, stored + type.d_at, layout.factor_bytes);
        append_multiples(scales, type, layout, block);
        for (unsigned first = 0; first < type.values; first += chunk_codes) {
            uint32_t words[max_code_bits];
            if (layout.in_lanes)
                pack_lanes(block.codes + first, layout.bits, flipped, words);
            else
                pack_stream(block.codes + first, layout.bits, words);
            append(heads, words, layout.head_words * sizeof *words);
            append(tails, words + layout.head_words,
                   (layout.bits - layout.head_words) * sizeof *words);
        }
    }
}

} // namespace rq
