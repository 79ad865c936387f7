/* An encoding is one struct: a chunk of `size` consecutive weights of a row, in registers.
 *
 *   load(row, index)   fetches a chunk, and does nothing that would wait for the loads
 *   code(i), scale(g)  weight i is their product, plus offset(g) where `has_offset`.
 *                      It lies in group g of the chunk's `groups`. Where `has_divisor`, the scale
 *                      is first divided by the row's, which a product does once, to its sum.
 *   quad(j)            where `is_integer`: four codes as signed bytes, for integer products.
 *                      Byte b of quads 2n and 2n + 1 together is weight 8n + order(b).
 *                      Where `has_zero`, the bytes are the codes plus zero().
 *                      Where `has_nibbles`, those two are the low and high nibbles of word n.
 *
 * Every `i`, `j` and `g` is a constant once loops are unrolled, so a chunk stays in registers. */
#pragma once

#include "runtime/cuda/kernels/streams.cuh"

namespace rq {

struct matrix_row {
    const uint8_t *parts[matrix::max_parts];
    int group_shift;
    float scale; /* where `has_row_scale`: the third part, in fewer registers than its address */

    template <class T> RQ_DEVICE T item(int part, unsigned index) const {
        return load_constant(reinterpret_cast<const T *>(parts[part]) + index);
    }
};

RQ_DEVICE matrix_row row_of(const matrix &weights, int row, int expert = 0) {
    matrix_row view = {{}, weights.group_shift, 1};
#pragma unroll
    for (int p = 0; p < matrix::max_parts; p++) {
        const matrix::part &part = weights.parts[p];
        view.parts[p] =
            part.data + size_t(expert * part.rows + (row >> part.row_shift)) * part.pitch;
    }
    if (weights.parts[2].data)
        view.scale = *reinterpret_cast<const float *>(view.parts[2]);
    return view;
}

/* Item `index` of a plane whose items are `count` words. A signed index cannot wrap, so loads that
 * are a constant apart share an address. */
template <int count> RQ_DEVICE void load_words(const uint8_t *plane, int index, uint32_t *words) {
    using Item =
        std::conditional_t<count == 4, uint4, std::conditional_t<count == 2, uint2, uint32_t>>;
    const Item item = load_streaming(reinterpret_cast<const Item *>(plane) + index);
    memcpy(words, &item, sizeof item);
}

/* In each byte, `count` bits move from one place to another, and the rest are cleared. */
RQ_DEVICE uint32_t move_fields(uint32_t word, int count, int from, int to) {
    return (to > from ? word << (to - from) : word >> (from - to)) &
           ((1u << count) - 1) * 0x01010101 << to;
}

/* Four levels as 128 less their magnitudes, which leaves each byte's top bit clear. */
RQ_DEVICE uint32_t complements(int a, int b, int c, int d) {
    return 0x80808080 - uint32_t(abs(a) | abs(b) << 8 | abs(c) << 16 | abs(d) << 24);
}

/* 2^23 plus byte i. Under that exponent a byte counts in ones, which beats a conversion's
 * throughput. */
RQ_DEVICE float raised_byte(uint32_t word, int i) {
    return __uint_as_float(pick_bytes(word, 0x4B000000, 0x7440 + i));
}

struct chunk_defaults {
    static constexpr bool is_integer = false, has_offset = false, has_zero = false,
                          has_nibbles = false, has_row_scale = false, has_divisor = false,
                          has_huge_scales = false, is_rotated = false;
    static constexpr int groups = 1;
    static constexpr int tail_bytes = 0; /* of `words`: these lie in the third part */
    static RQ_DEVICE int order(int byte) {
        return byte;
    }
    RQ_DEVICE float scale(int) const {
        return 1;
    }
};

struct int8_chunk : chunk_defaults {
    static constexpr const char *name = "int8";
    static constexpr int size = 16;
    static constexpr bool is_integer = true;
    uint32_t words[4], scale_bits;

    RQ_DEVICE void load(const matrix_row &row, unsigned index) {
        load_words<4>(row.parts[0], index, words);
        scale_bits = row.item<uint16_t>(1, index * size >> row.group_shift);
    }
    RQ_DEVICE float code(int i) const {
        return int8_t(words[i / 4] >> i % 4 * 8);
    }
    RQ_DEVICE uint32_t quad(int j) const {
        return words[j];
    }
    RQ_DEVICE float scale(int) const {
        return unpack<f16>(scale_bits, 0);
    }
};

struct uint8_chunk : chunk_defaults {
    static constexpr const char *name = "int8:offset";
    static constexpr int size = 16;
    static constexpr bool is_integer = true, has_offset = true, has_zero = true;
    uint32_t words[4], grid;

    RQ_DEVICE void load(const matrix_row &row, unsigned index) {
        load_words<4>(row.parts[0], index, words);
        grid = row.item<uint32_t>(1, index * size >> row.group_shift);
    }
    RQ_DEVICE float code(int i) const {
        return raised_byte(words[i / 4], i % 4) - 0x1p23f;
    }
    RQ_DEVICE uint32_t quad(int j) const {
        return words[j] ^ 0x80808080;
    }
    RQ_DEVICE float zero() const {
        return -128;
    }
    RQ_DEVICE float scale(int) const {
        return unpack<f16>(grid, 0);
    }
    RQ_DEVICE float offset(int) const {
        return unpack<f16>(grid, 1);
    }
};

struct int4_chunk : chunk_defaults {
    static constexpr const char *name = "int4";
    static constexpr int size = 32;
    static constexpr bool is_integer = true, has_offset = true, has_nibbles = true;
    uint32_t words[4], grid;

    RQ_DEVICE void load(const matrix_row &row, unsigned index) {
        load_words<4>(row.parts[0], index, words);
        grid = row.item<uint32_t>(1, index * size >> row.group_shift);
    }
    RQ_DEVICE float code(int i) const {
        return float(words[i / 8] >> i % 8 * 4 & 15);
    }
    RQ_DEVICE uint32_t quad(int j) const {
        return words[j / 2] >> j % 2 * 4 & 0x0F0F0F0F;
    }
    static RQ_DEVICE int order(int byte) {
        return byte % 4 * 2 + byte / 4;
    }
    RQ_DEVICE float scale(int) const {
        return unpack<f16>(grid, 0);
    }
    RQ_DEVICE float offset(int) const {
        return unpack<f16>(grid, 1);
    }
};

/* int3, int5 and int6, whose codes cross the bytes of a stream. A chunk is not aligned to 16 bytes,
 * so it is loaded by the word, and L1 joins the loads. */
template <int bits> struct stream_chunk : chunk_defaults {
    static constexpr const char *name = bits == 3 ? "int3" : bits == 5 ? "int5" : "int6";
    static constexpr int size = 32;
    static constexpr bool is_integer = true, has_offset = true;
    static constexpr uint32_t one = (1 << bits) - 1, two = (1 << 2 * bits) - 1;
    uint32_t words[bits], grid;

    RQ_DEVICE void load(const matrix_row &row, unsigned index) {
#pragma unroll
        for (int w = 0; w < bits; w++)
            words[w] = row.item<uint32_t>(0, index * bits + w);
        grid = row.item<uint32_t>(1, index * size >> row.group_shift);
    }
    /* The stream from code i on. */
    RQ_DEVICE uint32_t from(int i) const {
        const int word = i * bits / 32;
        return uint32_t((uint64_t{words[min(word + 1, bits - 1)]} << 32 | words[word]) >>
                        i * bits % 32);
    }
    RQ_DEVICE float code(int i) const {
        return float(from(i) & one);
    }
    RQ_DEVICE uint32_t quad(int j) const {
        const uint32_t four = from(4 * j),
                       pairs = (four & two) | (four << (16 - 2 * bits) & two << 16);
        return (pairs & one * 0x00010001) | (pairs << (8 - bits) & one * 0x01000100);
    }
    RQ_DEVICE float scale(int) const {
        return unpack<f16>(grid, 0);
    }
    RQ_DEVICE float offset(int) const {
        return unpack<f16>(grid, 1);
    }
};

/* A K-quant, as rq_gpu_blocks lays it out. Signed codes are taken to the top of their bytes, and
 * their scale is that much smaller. */
template <int bits, int group, bool is_signed> struct block_chunk : chunk_defaults {
    static constexpr const char *name = bits == 2   ? "Q2_K"
                                        : bits == 3 ? "Q3_K"
                                        : bits == 4 ? "Q4_K"
                                        : bits == 5 ? "Q5_K"
                                                    : "Q6_K";
    static constexpr int size = 32, groups = size / group, block_chunks = 8;
    static constexpr bool is_integer = true, has_offset = !is_signed;
    static constexpr bool has_nibbles = bits == 4 && !is_signed;
    static constexpr int head_words = bits < 4 ? 2 : 4, tail_bytes = 4 * (bits - head_words);
    static constexpr int lift = is_signed ? 8 - bits : 0;
    uint32_t words[bits];
    uint32_t factors;   /* d and dmin */
    uint32_t multiples; /* with the mins */

    RQ_DEVICE void load(const matrix_row &row, unsigned index) {
        using Factors = std::conditional_t<has_offset, uint32_t, uint16_t>;
        using Multiples = std::conditional_t<has_offset || groups == 2, uint16_t, uint8_t>;
        constexpr unsigned ratio = sizeof(Factors) / sizeof(Multiples);
        const unsigned block = index / block_chunks;
        load_codes(row, index);
        factors = row.item<Factors>(1, block * (1 + block_chunks / ratio));
        multiples = row.item<Multiples>(1, index + (block + 1) * ratio);
    }
    RQ_DEVICE void load_codes(const matrix_row &row, unsigned index) {
        load_words<head_words>(row.parts[0], index, words);
        if constexpr (tail_bytes > 0)
            load_words<bits - head_words>(row.parts[2], index, words + head_words);
    }
    RQ_DEVICE uint32_t quad(int j) const {
        const int word = j * bits / 8, first = j * bits % 8, count = min(bits, 8 - first);
        const uint32_t low = move_fields(words[word], count, first, lift);
        return count == bits ? low
                             : low | move_fields(words[min(word + 1, bits - 1)], bits - count, 0,
                                                 lift + count);
    }
    RQ_DEVICE float code(int i) const {
        if constexpr (is_signed)
            return int8_t(quad(i / 4) >> i % 4 * 8);
        else
            return raised_byte(quad(i / 4), i % 4) - 0x1p23f;
    }
    /* Where there are mins, each follows its multiple, and Q2_K's two share a byte. */
    RQ_DEVICE float field(int i) const {
        constexpr int width = 8 / groups;
        return float(multiples >> width * i & ((1 << width) - 1));
    }
    RQ_DEVICE float multiple(int g) const {
        return has_offset ? field(2 * g) : float(int8_t(multiples >> 8 * g));
    }
    RQ_DEVICE float scale(int g) const {
        return unpack<f16>(factors, 0) * (1.0f / (1 << lift)) * multiple(g);
    }
    RQ_DEVICE float offset(int g) const {
        return -(unpack<f16>(factors, 1) * field(2 * g + 1));
    }
};

/* Its nibbles are a stream, so that four in a row pick from a table of eight levels at once. A
 * nibble of the other table picks a sign, which is zero. Then 128 plus one pick less the other is
 * the level's byte, and no byte borrows from the next. */
struct iq4_chunk : block_chunk<4, 32, true> {
    static constexpr const char *name = "IQ4_XS";

    RQ_DEVICE uint32_t quad(int j) const {
        const uint32_t nibbles = words[j / 2] >> j % 2 * 16;
        const uint32_t negative =
            pick_bytes(complements(-127, -104, -83, -65), complements(-49, -35, -22, -10), nibbles);
        const uint32_t positive =
            pick_bytes(complements(1, 13, 25, 38), complements(53, 69, 89, 113), nibbles ^ 0x8888);
        return 0x80808080 + negative - positive;
    }
    RQ_DEVICE float code(int i) const {
        return int8_t(quad(i / 4) >> i % 4 * 8);
    }
    RQ_DEVICE float scale(int) const {
        return unpack<f16>(factors, 0) * multiple(0);
    }
};

/* Q4_0, Q5_0 and IQ4_NL have the codes of a K-quant, but a block is one chunk, with only its d. */
template <class Codes, int middle_code> struct short_block_chunk : Codes {
    static constexpr const char *name = middle_code == 8    ? "Q4_0"
                                        : middle_code == 16 ? "Q5_0"
                                                            : "IQ4_NL";
    static constexpr bool has_offset = false, has_zero = middle_code != 0;

    RQ_DEVICE void load(const matrix_row &row, unsigned index) {
        this->load_codes(row, index);
        this->factors = row.item<uint16_t>(1, index);
    }
    RQ_DEVICE float code(int i) const {
        return Codes::code(i) - zero();
    }
    RQ_DEVICE float zero() const {
        return middle_code;
    }
    RQ_DEVICE float scale(int) const {
        return unpack<f16>(this->factors, 0);
    }
};

/* The codes are twice the E2M1 values, which makes them whole, and the scales are halved. Each sign
 * picks its magnitudes as in iq4_chunk. */
struct fp4_codes : chunk_defaults {
    static constexpr int size = 32;
    static constexpr bool is_integer = true;
    uint32_t words[4], scale_bits;

    RQ_DEVICE uint32_t quad(int j) const {
        constexpr uint32_t low = 0x03020100, high = 0x0C080604, middle = 0x80808080;
        const uint32_t nibbles = words[j / 2] >> j % 2 * 16;
        return (middle + pick_bytes(low, high, nibbles) - pick_bytes(low, high, nibbles ^ 0x8888)) ^
               middle;
    }
    RQ_DEVICE float code(int i) const {
        return int8_t(quad(i / 4) >> i % 4 * 8);
    }
};

struct nvfp4_chunk : fp4_codes {
    static constexpr const char *name = "nvfp4";
    static constexpr int groups = 2;
    static constexpr bool has_row_scale = true, has_divisor = true;
    float divisor = 1; /* so that an empty chunk decodes to zeros */

    RQ_DEVICE void load(const matrix_row &row, unsigned index) {
        load_words<4>(row.parts[0], index, words);
        scale_bits = row.item<uint16_t>(1, index);
        divisor = row.scale;
    }
    RQ_DEVICE float scale(int g) const {
        return 0.5f * unpack_e4m3(scale_bits, g);
    }
};

struct mxfp4_chunk : fp4_codes {
    static constexpr const char *name = "mxfp4";
    static constexpr bool has_huge_scales = true; /* up to the top of f32's range */

    RQ_DEVICE void load(const matrix_row &row, unsigned index) {
        load_words<4>(row.parts[0], index, words);
        scale_bits = row.item<uint8_t>(1, index);
    }
    /* E8M0 is an f32's exponent, except that 0 is no zero and 255 no infinity. */
    RQ_DEVICE float scale(int) const {
        const uint32_t is_special = scale_bits == 0 || scale_bits == 0xFF;
        return 0.5f * __uint_as_float(scale_bits << 23 | is_special << 22);
    }
};

/* Also fp8:channel, whose group is the whole row. */
struct fp8_chunk : chunk_defaults {
    static constexpr const char *name = "fp8";
    static constexpr int size = 16;
    uint32_t words[4];
    float block_scale;

    RQ_DEVICE void load(const matrix_row &row, unsigned index) {
        load_words<4>(row.parts[0], index, words);
        block_scale = row.item<float>(1, index * size >> row.group_shift);
    }
    RQ_DEVICE float code(int i) const {
        return unpack_e4m3(words[i / 4], i % 4);
    }
    RQ_DEVICE float scale(int) const {
        return block_scale;
    }
};

struct unary_chunk : chunk_defaults {
    static constexpr const char *name = "unary";
    static constexpr int size = 16;
    static constexpr bool has_row_scale = true;
    uint32_t words[4], signs;
    float row_scale;

    RQ_DEVICE void load(const matrix_row &row, unsigned index) {
        load_words<4>(row.parts[0], index, words);
        signs = row.item<uint16_t>(1, index);
        row_scale = row.scale;
    }
    RQ_DEVICE float code(int i) const {
        const float magnitude = raised_byte(words[i / 4], i % 4) - 0x1p23f;
        return __uint_as_float(__float_as_uint(magnitude) | (signs << (31 - i) & 1u << 31));
    }
    RQ_DEVICE float scale(int) const {
        return row_scale;
    }
};

template <class T> struct half_chunk : chunk_defaults {
    static constexpr const char *name = std::is_same_v<T, f16> ? "f16" : "bf16";
    static constexpr int size = 8;
    uint32_t words[4];

    RQ_DEVICE void load(const matrix_row &row, unsigned index) {
        load_words<4>(row.parts[0], index, words);
    }
    RQ_DEVICE float code(int i) const {
        return unpack<T>(words[i / 2], i % 2);
    }
};

struct f32_chunk : chunk_defaults {
    static constexpr const char *name = "f32";
    static constexpr int size = 8;
    uint32_t words[8];

    RQ_DEVICE void load(const matrix_row &row, unsigned index) {
        load_words<4>(row.parts[0], 2 * index, words);
        load_words<4>(row.parts[0], 2 * index + 1, words + 4);
    }
    RQ_DEVICE float code(int i) const {
        return __uint_as_float(words[i]);
    }
};

/* A quarter of a stream. Its weights are those of the rotated row. */
template <int bits> struct trellis_chunk : chunk_defaults {
    static constexpr const char *names[] = {"trellis2", "trellis3", "trellis4", "trellis5",
                                            "trellis6"};
    static constexpr const char *name = names[bits - 2];
    static constexpr int code_bits = bits;
    static constexpr int size = 32, steps = size / RQ_STRETCHES, quarters = RQ_STREAM / size;
    static constexpr bool is_rotated = true;
    uint32_t words[ring<bits>::reach(steps)], scale_bits;

    RQ_DEVICE void load(const matrix_row &row, unsigned index) {
        const unsigned stream = index / quarters * ring<bits>::words,
                       first = index % quarters * bits;
#pragma unroll
        for (unsigned i = 0; i < ring<bits>::reach(steps); i++) {
            const bool wraps = first + i >= ring<bits>::words;
            const auto word = row.item<uint32_t>(0, stream + first + i - wraps * ring<bits>::words);
            words[i] = wraps ? ring<bits>::wrapped(word) : word;
        }
        scale_bits = row.item<uint16_t>(1, 0);
    }
    RQ_DEVICE float code(int i) const {
        const int stretch = stretch_of_column(i % RQ_STRETCHES);
        const uint32_t quad = ring<bits>::quad(words, i / RQ_STRETCHES, stretch / 4);
        return float(int8_t(quad >> stretch % 4 * 8) + ring<bits>::offset);
    }
    RQ_DEVICE float scale(int) const {
        return unpack<bf16>(scale_bits, 0);
    }
};

/* Calls `visit(chunk, position)` with an empty chunk of each encoding. */
template <class Visitor> void each_encoding(Visitor visit) {
    int position = 0;
    const auto each = [&](auto... chunks) { (visit(chunks, position++), ...); };
    each(int8_chunk{}, int4_chunk{}, stream_chunk<3>{}, stream_chunk<5>{}, stream_chunk<6>{},
         fp8_chunk{}, unary_chunk{}, half_chunk<f16>{}, half_chunk<bf16>{}, f32_chunk{},
         block_chunk<2, 16, false>{}, block_chunk<3, 16, true>{}, block_chunk<4, 32, false>{},
         block_chunk<5, 32, false>{}, block_chunk<6, 16, true>{}, iq4_chunk{}, nvfp4_chunk{},
         mxfp4_chunk{}, uint8_chunk{}, trellis_chunk<2>{}, trellis_chunk<3>{}, trellis_chunk<4>{},
         trellis_chunk<5>{}, trellis_chunk<6>{}, short_block_chunk<block_chunk<4, 32, false>, 8>{},
         short_block_chunk<block_chunk<5, 32, false>, 16>{}, short_block_chunk<iq4_chunk, 0>{});
}

template <class Visitor> void with_encoding(const matrix &weights, Visitor visit) {
    each_encoding([&](auto chunk, int position) {
        if (position == weights.encoding)
            visit(chunk);
    });
}

/* The same for kernels that serve only encodings that are rotated, or only the others. */
template <bool rotated, class Visitor> void with_encoding_if(const matrix &weights, Visitor visit) {
    with_encoding(weights, [&](auto chunk) {
        if constexpr (decltype(chunk)::is_rotated == rotated)
            visit(chunk);
    });
}

/* Weights [first, first + 8) of a chunk, in the reference's bits. A code of an encoding with an
 * offset times its scale is exact, so it does not matter whether the sum is fused. */
template <class Chunk> RQ_DEVICE floats decode_octet(const Chunk &chunk, int first) {
    const int group = first * Chunk::groups / Chunk::size;
    float scale = chunk.scale(group);
    if constexpr (Chunk::has_divisor)
        scale /= chunk.divisor;
    floats values;
#pragma unroll
    for (int i = 0; i < octet; i++) {
        values.at[i] = chunk.code(first + i) * scale;
        if constexpr (Chunk::has_offset)
            values.at[i] += chunk.offset(group);
    }
    return values;
}

} // namespace rq
