/* One token through a split of the cache in f32. The warps divide among the query heads, and each
 * unpacks the keys and values for itself. */
#pragma once

#include "runtime/cuda/kernels/splits.cuh"

namespace rq {

template <int head_width, bool capped> struct by_strands {
    static constexpr int width = head_width, threads = chained_threads;
    static constexpr int least_span = 32, span_unit = 32;
    static constexpr bool takes_any_group = true;
    /* A position takes this many lanes, so a warp follows several strands of positions. */
    static constexpr int lanes = width / octet, strands = warp_size / lanes;

    /* How many partial results each head has. */
    __host__ __device__ static constexpr int shares(int heads) {
        return chained_warps / heads * strands;
    }

    static constexpr int most_partials(int) {
        return chained_warps * strands;
    }

    RQ_DEVICE static void attend(const attention_job &job, split part, int heads) {
        auto &shared = *shared_memory<token_memory<width>>();
        const int head_warps = chained_warps / heads;
        if (warp_index() < heads * head_warps)
            follow(job, part, shared.queries[warp_index() / head_warps],
                   part.begin + warp_index() % head_warps * strands, head_warps * strands,
                   shared.partials + warp_index() * strands);
    }

    /* A warp's strands take the positions from `first` on, then skip to the next `stride`. */
    RQ_DEVICE static void follow(const attention_job &job, split part, const float *query,
                                 int first, int stride, partial<width> *results) {
        constexpr int depth = capped && width == 64 ? 1 : 2; /* two would spill there */
        const int strand = lane_index() / lanes, col = lane_index() % lanes * octet;
        floats sum = {};
        float peak = no_peak, total = 0;
        const scorer<capped> score_of(job);
#pragma unroll 1
        for (; first < part.end; first += depth * stride) {
            const auto load = [&](f16 *cache, int d) {
                const int position = min(first + d * stride + strand, part.end - 1);
                const f16 *at = cached<width>(job, cache, part.kv_head, position) + col;
                if (job.prefetches && position + lookahead < part.end)
                    prefetch_sector(at + lookahead * width);
                return *reinterpret_cast<const uint4 *>(at);
            };
            uint4 key_bits[depth], value_bits[depth];
#pragma unroll
            for (int d = 0; d < depth; d++)
                key_bits[d] = load(job.key_cache, d), value_bits[d] = load(job.value_cache, d);

            const floats q = read_octet(query + col);
            float scores[depth], new_peak = peak;
#pragma unroll
            for (int d = 0; d < depth; d++) {
                const float score =
                    score_of(sum_lanes<lanes>(q.dot(unpack_octet<f16>(key_bits[d]))));
                scores[d] = first + d * stride + strand < part.end ? score : -INFINITY;
                new_peak = fmaxf(new_peak, scores[d]);
            }

            const float kept = fast_exp2(peak - new_peak);
            peak = new_peak;
            total *= kept;
            sum.multiply(kept);
#pragma unroll
            for (int d = 0; d < depth; d++) {
                const float weight = fast_exp2(scores[d] - peak);
                total += weight;
                sum.add(unpack_octet<f16>(value_bits[d]), weight);
            }
        }
        write_octet(results[strand].values + col, sum);
        if (col == 0)
            results[strand].peak = peak, results[strand].total = total;
    }
};

} // namespace rq
