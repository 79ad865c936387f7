/* The inputs that meet one chunk of weights, as a matrix-vector product keeps them in shared
 * memory. Each struct is an odd number of 16-byte units, so a warp reads without bank conflicts.
 *
 * Neighbouring lanes each `stage` one octet of a chunk's inputs, and whole warps call it together.
 * `accumulate` adds the products with two rows, which share each load. */
#pragma once

#include "runtime/cuda/kernels/encodings.cuh"

namespace rq {

template <class Chunk> struct alignas(16) float_inputs {
    static_assert(!Chunk::has_offset);
    float values[Chunk::size + 4];

    RQ_DEVICE void stage(int first, const floats &x) {
        write_octet(values + first, x);
    }

    RQ_DEVICE void accumulate(const Chunk (&rows)[2], float (&sums)[2]) const {
        float dots[2] = {};
#pragma unroll
        for (int first = 0; first < Chunk::size; first += octet) {
            const floats x = read_octet(values + first);
#pragma unroll
            for (int i = 0; i < octet; i++) {
                dots[0] += rows[0].code(first + i) * x.at[i];
                dots[1] += rows[1].code(first + i) * x.at[i];
            }
        }
        sums[0] += dots[0] * rows[0].scale(0);
        sums[1] += dots[1] * rows[1].scale(0);
    }
};

struct integer_octet {
    uint4 pairs;
    float step;
};

/* Runs of `lanes` neighbours share a step. Integer i stands for input order(i). */
template <int lanes, class Order>
RQ_DEVICE integer_octet round_octet(const floats &x, Order order) {
    /* Compared as bits, a NaN is the peak, and so reaches the product through `step`. */
    uint32_t peak_bits = __float_as_uint(0x1p-100f);
#pragma unroll
    for (float value : x.at)
        peak_bits = max(peak_bits, __float_as_uint(value) & 0x7FFFFFFF);
    const float peak = __uint_as_float(max_lanes<lanes>(peak_bits));

    /* Adding 1.5 · 2^23 rounds to a whole number, and leaves it in the low bits. */
    const float inverse = __fdividef(32767, peak);
    const auto pair = [&](int i) {
        return pick_bytes(__float_as_uint(x.at[order(i)] * inverse + 0x1.8p23f),
                          __float_as_uint(x.at[order(i + 1)] * inverse + 0x1.8p23f), 0x5410);
    };
    return {{pair(0), pair(2), pair(4), pair(6)}, peak * (1.0f / 32767)};
}

/* Inputs as 16-bit integers with a scale for each chunk. One instruction then multiplies two
 * weights as they are stored, where floats would take three for each weight. */
template <class Chunk> struct alignas(16) integer_inputs {
    static constexpr int octets = Chunk::size / octet, group_octets = octets / Chunk::groups;
    uint4 values[octets];
    float step, totals[Chunk::groups];

    RQ_DEVICE void stage(int first, const floats &x) {
        const integer_octet rounded =
            round_octet<octets>(x, [](int byte) { return Chunk::order(byte); });
        float total = x.sum();
        if constexpr (Chunk::has_offset || Chunk::has_zero)
            total = sum_lanes<group_octets>(total);
        values[first / octet] = rounded.pairs;
        if (first == 0)
            step = rounded.step;
        if (first % (group_octets * octet) == 0)
            totals[first / (group_octets * octet)] = total;
    }

    RQ_DEVICE void accumulate(const Chunk (&rows)[2], float (&sums)[2]) const {
        int dots[2][Chunk::groups] = {};
        int raised[2] = {}; /* of high nibbles, which count 16 times where they are */
#pragma unroll
        for (int n = 0; n < octets; n++) {
            const uint4 x = values[n];
#pragma unroll
            for (int r = 0; r < 2; r++) {
                int &dot = dots[r][n / group_octets];
                dot = dot_quad(rows[r].quad(2 * n), x.x, x.y, dot);
                if constexpr (Chunk::has_nibbles)
                    raised[r] =
                        dot_unsigned_quad(rows[r].words[n] & 0xF0F0F0F0, x.z, x.w, raised[r]);
                else
                    dot = dot_quad(rows[r].quad(2 * n + 1), x.z, x.w, dot);
            }
        }
#pragma unroll
        for (int r = 0; r < 2; r++)
#pragma unroll
            for (int g = 0; g < Chunk::groups; g++) {
                float dot = float(dots[r][g] + (raised[r] >> 4)) * step;
                if constexpr (Chunk::has_zero)
                    dot -= totals[g] * rows[r].zero();
                sums[r] += dot * rows[r].scale(g);
                if constexpr (Chunk::has_offset)
                    sums[r] += totals[g] * rows[r].offset(g);
            }
    }
};

template <class Chunk>
using inputs_of = std::conditional_t<Chunk::is_integer, integer_inputs<Chunk>, float_inputs<Chunk>>;

} // namespace rq
