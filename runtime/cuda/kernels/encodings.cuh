/* An encoding is one struct: a chunk of `size` consecutive weights of a row, in registers.
 *
 *   load(row, index)   fetches a chunk, and does nothing that would wait for the loads
 *   code(i), scale()   weight i is their product, plus offset() where `has_offset`
 *   quad(j)            where `is_integer`: four codes as signed bytes, for integer products.
 *                      Byte b of quads 2n and 2n + 1 together is weight 8n + order(b).
 *
 * Every `i` and `j` is a constant once loops are unrolled, so a chunk stays in registers. */
#pragma once

#include "runtime/cuda/kernels/common.cuh"

namespace rq {

struct matrix_row {
    const uint8_t *parts[matrix::max_parts];
    int group_shift;
    float scale; /* the third part, if there is one: it takes fewer registers than its address */

    template <class T> RQ_DEVICE T item(int part, unsigned index) const {
        return load_constant(reinterpret_cast<const T *>(parts[part]) + index);
    }

    RQ_DEVICE void load_codes(unsigned index, uint32_t *words) const {
        const uint4 codes = load_streaming(reinterpret_cast<const uint4 *>(parts[0]) + index);
        words[0] = codes.x, words[1] = codes.y, words[2] = codes.z, words[3] = codes.w;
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

struct chunk_defaults {
    static constexpr bool is_integer = false, has_offset = false;
    static RQ_DEVICE int order(int byte) {
        return byte;
    }
    RQ_DEVICE float scale() const {
        return 1;
    }
};

struct int8_chunk : chunk_defaults {
    static constexpr const char *name = "int8";
    static constexpr int size = 16;
    static constexpr bool is_integer = true;
    uint32_t words[4], scale_bits;

    RQ_DEVICE void load(const matrix_row &row, unsigned index) {
        row.load_codes(index, words);
        scale_bits = row.item<uint16_t>(1, index * size >> row.group_shift);
    }
    RQ_DEVICE float code(int i) const {
        return int8_t(words[i / 4] >> i % 4 * 8);
    }
    RQ_DEVICE uint32_t quad(int j) const {
        return words[j];
    }
    RQ_DEVICE float scale() const {
        return unpack<f16>(scale_bits, 0);
    }
};

struct int4_chunk : chunk_defaults {
    static constexpr const char *name = "int4";
    static constexpr int size = 32;
    static constexpr bool is_integer = true, has_offset = true;
    uint32_t words[4], grid;

    RQ_DEVICE void load(const matrix_row &row, unsigned index) {
        row.load_codes(index, words);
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
    RQ_DEVICE float scale() const {
        return unpack<f16>(grid, 0);
    }
    RQ_DEVICE float offset() const {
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
    RQ_DEVICE float scale() const {
        return unpack<f16>(grid, 0);
    }
    RQ_DEVICE float offset() const {
        return unpack<f16>(grid, 1);
    }
};

struct fp8_chunk : chunk_defaults {
    static constexpr const char *name = "fp8";
    static constexpr int size = 16, block = 128;
    uint32_t words[4];
    float block_scale;

    RQ_DEVICE void load(const matrix_row &row, unsigned index) {
        row.load_codes(index, words);
        block_scale = row.item<float>(1, index / (block / size));
    }
    RQ_DEVICE float code(int i) const {
        return unpack_e4m3(words[i / 4], i % 4);
    }
    RQ_DEVICE float scale() const {
        return block_scale;
    }
};

struct unary_chunk : chunk_defaults {
    static constexpr const char *name = "unary";
    static constexpr int size = 16;
    uint32_t words[4], signs;
    float row_scale;

    RQ_DEVICE void load(const matrix_row &row, unsigned index) {
        row.load_codes(index, words);
        signs = row.item<uint16_t>(1, index);
        row_scale = row.scale;
    }
    /* A byte under the exponent of 2^23 counts in ones, which beats a conversion's throughput. */
    RQ_DEVICE float code(int i) const {
        const float raised = __uint_as_float(pick_bytes(words[i / 4], 0x4B000000, 0x7440 + i % 4));
        return __uint_as_float(__float_as_uint(raised - 0x1p23f) | (signs << (31 - i) & 1u << 31));
    }
    RQ_DEVICE float scale() const {
        return row_scale;
    }
};

template <class T> struct half_chunk : chunk_defaults {
    static constexpr const char *name = std::is_same_v<T, f16> ? "f16" : "bf16";
    static constexpr int size = 8;
    uint32_t words[4];

    RQ_DEVICE void load(const matrix_row &row, unsigned index) {
        row.load_codes(index, words);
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
        row.load_codes(2 * index, words);
        row.load_codes(2 * index + 1, words + 4);
    }
    RQ_DEVICE float code(int i) const {
        return __uint_as_float(words[i]);
    }
};

/* Calls `visit(chunk, position)` with an empty chunk of each encoding. */
template <class Visitor> void each_encoding(Visitor visit) {
    int position = 0;
    const auto each = [&](auto... chunks) { (visit(chunks, position++), ...); };
    each(int8_chunk{}, int4_chunk{}, stream_chunk<3>{}, stream_chunk<5>{}, stream_chunk<6>{},
         fp8_chunk{}, unary_chunk{}, half_chunk<f16>{}, half_chunk<bf16>{}, f32_chunk{});
}

template <class Visitor> void with_encoding(const matrix &weights, Visitor visit) {
    each_encoding([&](auto chunk, int position) {
        if (position == weights.encoding)
            visit(chunk);
    });
}

/* Weights [first, first + 8) of a chunk, in the reference's bits. A code of an encoding with an
 * offset times an f16 scale is exact, so it does not matter whether the sum is fused. */
template <class Chunk> RQ_DEVICE floats decode_octet(const Chunk &chunk, int first) {
    floats values;
#pragma unroll
    for (int i = 0; i < octet; i++) {
        values.at[i] = chunk.code(first + i) * chunk.scale();
        if constexpr (Chunk::has_offset)
            values.at[i] += chunk.offset();
    }
    return values;
}

} // namespace rq
