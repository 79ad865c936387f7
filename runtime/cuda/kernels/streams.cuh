/* A trellis's levels, eight at a time from the words of a stream. quant/trellis/trellis.h has the
 * layout. */
#pragma once

#include "runtime/cuda/kernels/common.cuh"

namespace rq {

constexpr unsigned a_where_c_else_b = 0xE4, exclusive_or = 0x96;

template <int bits> struct ring {
    static constexpr int words = RQ_STREAM / 32 * bits;

    /* The words that some steps from a word's start reach. */
    static constexpr __host__ __device__ int reach(int steps) {
        return ceil_div((steps - 1) * bits + RQ_WINDOW_BITS, 4);
    }

    static constexpr __host__ __device__ int entry(int table, int index) {
        constexpr int8_t tables[][2][16] = RQ_TRELLIS_TABLES;
        return tables[bits - 2][table][index];
    }

    static constexpr __host__ __device__ int lowest(int table) {
        int low = 0;
        for (int i = 0; i < 16; i++)
            low = entry(table, i) < low ? entry(table, i) : low;
        return low;
    }

    /* Four entries less the lowest, which leaves each byte's top bit clear. */
    static constexpr __host__ __device__ uint32_t raised(int table, int first) {
        uint32_t word = 0;
        for (int i = 0; i < 4; i++)
            word |= uint32_t(entry(table, first + i) - lowest(table)) << 8 * i;
        return word;
    }

    /* A level is its byte in a quad, plus this. */
    static constexpr int offset = lowest(0) + lowest(1) + (bits == RQ_MAX_TRELLIS_BITS ? 128 : 0);

    /* A word as the stretch before sees it, once that has run past its own last. */
    static RQ_DEVICE uint32_t wrapped(uint32_t word) {
        return word >> 4 | word << 28;
    }

    static RQ_DEVICE uint32_t nibbles_at(const uint32_t *from, int bit) {
        if (bit % 4 == 0)
            return from[bit / 4];
        const uint32_t kept = 0x11111111u * (15 >> bit % 4);
        return combine_bits<a_where_c_else_b>(from[bit / 4] >> bit % 4,
                                              from[bit / 4 + 1] << (4 - bit % 4), kept);
    }

    /* A nibble of the table's other half picks a sign, which is zero. */
    template <int table> static RQ_DEVICE uint32_t look_up(uint32_t nibbles, int half) {
        constexpr uint32_t a = raised(table, 0), b = raised(table, 4), c = raised(table, 8),
                           d = raised(table, 12);
        return pick_bytes(a, b, nibbles >> 16 * half) +
               pick_bytes(c, d, combine_bits<exclusive_or>(nibbles, 0x88888888, 0) >> 16 * half);
    }

    /* Signed bytes for half of the stretches. */
    static RQ_DEVICE uint32_t quad(const uint32_t *from, int step, int half) {
        const int bit = step * bits;
        const auto indices = [&](int tap) {
            return combine_bits<exclusive_or>(nibbles_at(from, bit), nibbles_at(from, bit + tap),
                                              nibbles_at(from, bit + RQ_LAST_NIBBLE));
        };
        const uint32_t sums =
            look_up<0>(indices(RQ_FIRST_TAP), half) + look_up<1>(indices(RQ_SECOND_TAP), half);
        return bits == RQ_MAX_TRELLIS_BITS ? sums ^ 0x80808080 : sums;
    }
};

/* A stretch's column among those of a step, and the reverse. */
RQ_DEVICE int column_of_stretch(int stretch) {
    return stretch % 2 * 4 + stretch / 2;
}

RQ_DEVICE int stretch_of_column(int column) {
    return column % 4 * 2 + column / 4;
}

} // namespace rq
