/* One token through a split of the cache on the tensor cores. A warp takes up to eight query heads
 * through a tile of 16 positions at a time, and loads keys and values straight into its operands.
 *
 * Queries and weights each go in as two f16s that add up to them, so only the cache is rounded.
 * The order of a head's elements is whatever lets a lane load whole octets. In the terms of
 * multiply_tiles, lane 4r + c holds:
 *
 *   scores    a   the queries: head r's rounded part in row r, and its rest in row r + 8
 *             b   the key at position r, and then that at r + 8: its octets c, c + 4, ...
 *          sums   head r at positions 2c and 2c + 1, and then 8 further on
 *   results   a   the values at those four positions, transposed: their octets r, r + 8, ...
 *             b   head r's weights of those four positions
 *          sums   the same octets, of heads 2c and 2c + 1 */
#pragma once

#include "runtime/cuda/kernels/splits.cuh"

namespace rq {

constexpr int tile_positions = 16, tile_heads = 8;

/* A warp has registers for this many elements of the results, so two share a wider head. */
constexpr int max_tile_cols = 128;

/* Two values as a pair of f16s, and a pair for what that rounds away. */
RQ_DEVICE uint2 pack_with_rest(float low, float high) {
    const uint32_t rounded = pack<f16>(low, high);
    return {rounded, pack<f16>(low - unpack<f16>(rounded, 0), high - unpack<f16>(rounded, 1))};
}

template <int width, bool capped> struct tile_softmax {
    static constexpr int cols = width < max_tile_cols ? width : max_tile_cols,
                         value_octets = cols / octet / 8;
    const int r = lane_index() / 4, c = lane_index() % 4;
    float sums[value_octets][4][4] = {};
    float peak = no_peak, total = 0; /* of head r; the total is of this lane's positions */

    RQ_DEVICE int position_of(int i) const {
        return 2 * c + i % 2 + i / 2 * 8;
    }

    /* Rows after `last` are stale and may not be numbers, so they repeat it. */
    RQ_DEVICE static const uint4 *octets_of(const f16 *tile, int position, int last) {
        return reinterpret_cast<const uint4 *>(tile + unsigned(min(position, last) * width));
    }

    RQ_DEVICE void score(const uint4 *query, const f16 *keys, int last, scorer<capped> score_of,
                         float (&scores)[4]) const {
        float products[2][4] = {};
#pragma unroll 4
        for (int n = 0; n < width / octet; n += 4) {
            const uint4 front = query[2 * (n + c)], back = query[2 * (n + c) + 1];
#pragma unroll
            for (int half = 0; half < 2; half++) {
                const uint4 key = (octets_of(keys, r + 8 * half, last) + c)[n];
                multiply_tiles({front.x, front.y, front.z, front.w}, key.x, key.y, products[half]);
                multiply_tiles({back.x, back.y, back.z, back.w}, key.z, key.w, products[half]);
            }
        }
#pragma unroll
        for (int i = 0; i < 4; i++) {
            const float score = score_of(products[i / 2][i % 2] + products[i / 2][i % 2 + 2]);
            scores[i] = position_of(i) <= last ? score : -INFINITY;
        }
    }

    /* Turns scores into weights, and shrinks what was summed under a lower peak. */
    RQ_DEVICE void weigh(float (&scores)[4]) {
        const float old_peak = peak;
#pragma unroll
        for (const float score : scores)
            peak = fmaxf(peak, score);
        peak = max_lanes<4>(peak);
        const float kept = fast_exp2(old_peak - peak);
        total *= kept;
#pragma unroll
        for (float &score : scores)
            total += score = fast_exp2(score - peak);
        const float left = shuffle(kept, 8 * c), right = shuffle(kept, 8 * c + 4);
#pragma unroll
        for (auto &tiles : sums)
#pragma unroll
            for (auto &tile : tiles)
                tile[0] *= left, tile[1] *= right, tile[2] *= left, tile[3] *= right;
    }

    RQ_DEVICE void add(const float (&weights)[4], const f16 *values, int last) {
        constexpr uint32_t lows = 0x5410, highs = 0x7632;
        const uint2 near = pack_with_rest(weights[0], weights[1]),
                    far = pack_with_rest(weights[2], weights[3]);
#pragma unroll
        for (int n = 0; n < value_octets; n++) {
            uint32_t pairs[4][4]; /* [pair of elements, position] */
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const uint4 bits = (octets_of(values, position_of(i), last) + r)[8 * n];
                pairs[0][i] = bits.x, pairs[1][i] = bits.y;
                pairs[2][i] = bits.z, pairs[3][i] = bits.w;
            }
#pragma unroll
            for (int m = 0; m < 4; m++) {
                const uint32_t *at = pairs[m];
                const uint32_t transposed[4] = {
                    pick_bytes(at[0], at[1], lows), pick_bytes(at[0], at[1], highs),
                    pick_bytes(at[2], at[3], lows), pick_bytes(at[2], at[3], highs)};
                multiply_tiles(transposed, near.x, far.x, sums[n][m]);
                multiply_tiles(transposed, near.y, far.y, sums[n][m]);
            }
        }
    }

    /* The heads' results are `pitch` apart. */
    RQ_DEVICE void write(partial<width> *results, int heads, int pitch, int first_col) const {
        const float whole_total = sum_lanes<4>(total);
        if (c == 0 && r < heads && first_col == 0)
            results[r * pitch].peak = peak, results[r * pitch].total = whole_total;
#pragma unroll
        for (int side = 0; side < 2; side++)
#pragma unroll
            for (int n = 0; n < value_octets; n++) {
                floats values;
#pragma unroll
                for (int i = 0; i < octet; i++)
                    values.at[i] = sums[n][i / 2][i % 2 * 2 + side];
                if (const int head = 2 * c + side; head < heads)
                    write_octet(results[head * pitch].values + first_col + (8 * n + r) * octet,
                                values);
            }
    }
};

template <int head_width, bool capped> struct by_tiles {
    /* Half the threads of other chained kernels, with twice the registers. */
    static constexpr int width = head_width, threads = chained_threads / 2;
    static constexpr int warps = threads / warp_size;
    static constexpr int sides = ceil_div(width, max_tile_cols);
    static constexpr int least_span = warps * tile_positions, span_unit = tile_positions;
    static constexpr bool takes_any_group = false; /* a loop over heads would spill registers */

    /* How many warps share a head's positions, each with a partial result. */
    __host__ __device__ static constexpr int shares(int heads) {
        return heads > tile_heads ? warps / sides / 2 : warps / sides;
    }

    static constexpr int most_partials(int heads) {
        return heads * shares(heads);
    }

    RQ_DEVICE static void attend(const attention_job &job, split part, int heads) {
        auto &shared = *shared_memory<token_memory<width>>();
        for (int i = 2 * int(threadIdx.x); i < heads * width; i += 2 * threads) {
            float *pair = &shared.queries[i / width][i % width];
            *reinterpret_cast<uint2 *>(pair) = pack_with_rest(pair[0], pair[1]);
        }
        __syncthreads();

        const int warp = shuffle(warp_index(), 0); /* so that one register serves all lanes */
        const int first_col = warp % sides * max_tile_cols;
        const int first_head = warp / sides < shares(heads) ? 0 : tile_heads;
        const int share = warp / sides & (shares(heads) - 1),
                  stride = shares(heads) * tile_positions;
        const scorer<capped> score_of(job);
        tile_softmax<width, capped> softmax;
        const auto *query =
            reinterpret_cast<const uint4 *>(shared.queries[min(first_head + softmax.r, heads - 1)]);
#pragma unroll 1
        for (int first = part.begin + share * tile_positions; first < part.end; first += stride) {
            const f16 *keys = cached<width>(job, job.key_cache, part.kv_head, first);
            const f16 *values = cached<width>(job, job.value_cache, part.kv_head, first);
            const int left = part.end - first;
            if (job.prefetches && lane_index() == 0 && left > lookahead) {
                const int bytes = min(left - lookahead, tile_positions) * width * int(sizeof(f16));
                prefetch(keys + lookahead * width, bytes);
                prefetch(values + lookahead * width, bytes);
            }
            float scores[4];
            softmax.score(query, keys, left - 1, score_of, scores);
            softmax.weigh(scores);
            softmax.add(scores, values + first_col, left - 1);
        }
        softmax.write(shared.partials + first_head * shares(heads) + share, heads - first_head,
                      shares(heads), first_col);
    }
};

} // namespace rq
