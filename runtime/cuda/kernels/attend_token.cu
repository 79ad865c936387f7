/* Attention for one token, in one launch whose shape does not depend on the position.
 *
 * A block takes one split of the visible positions of one KV head. Its warps divide among the query
 * heads that share that KV head, so the cache is read from memory once. The last block to finish a
 * KV head merges the splits. */
#include "runtime/cuda/kernels/heads.cuh"

namespace rq {

/* A split is a multiple of this many positions. */
constexpr int split_unit = 32;

/* How many positions ahead the cache is prefetched, from before the previous kernel ends. */
constexpr int lookahead = 128;

/* Softmax over some of the positions, not yet divided by its total. */
template <int width> struct alignas(16) partial {
    float values[width];
    float peak, total;
};

template <int width> struct token_memory {
    /* A position takes width / 8 lanes, so a warp follows this many strands of positions. */
    static constexpr int strands = warp_size * octet / width;
    partial<width> partials[chained_warps * strands];
    float queries[chained_warps][width];
    unsigned earlier_splits;
};

struct merged {
    float value, peak, total;
};

template <int width> RQ_DEVICE merged merge(const partial<width> *partials, int count, int i) {
    merged all = {0, no_peak, 0};
#pragma unroll 4
    for (int n = 0; n < count; n++) {
        const float peak = fmaxf(all.peak, partials[n].peak);
        const float kept = fast_exp2(all.peak - peak), added = fast_exp2(partials[n].peak - peak);
        all = {all.value * kept + partials[n].values[i] * added, peak,
               all.total * kept + partials[n].total * added};
    }
    return all;
}

RQ_DEVICE void put_result(const attention_job &job, merged all, int head, int i, destination out) {
    const float total = all.total + sunk(job, head, all.peak);
    put(out, head * job.head_dim + i, __fdividef(all.value, total) * gate_of(job, 0, head, i));
}

/* The positions [begin, end) of a KV head, which are split number `index` of `count`. */
struct split {
    int kv_head, index, count, begin, end;
};

/* A warp's strands take the positions from `first` on, then skip to the next `stride`. */
template <int width, bool capped>
RQ_DEVICE void follow_strands(const attention_job &job, split part, const float *query, int first,
                              int stride, partial<width> *results) {
    constexpr int lanes = width / octet;
    constexpr int depth = capped && width == 64 ? 1 : 2; /* two would spill there */
    const int strand = lane_index() / lanes, col = lane_index() % lanes * octet;
    floats sum = {};
    float peak = no_peak, total = 0;
    const float scale = capped ? scale_under_cap(job) : score_scale(job);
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
            const floats key = unpack_octet<f16>(key_bits[d]);
            float score = 0;
#pragma unroll
            for (int i = 0; i < octet; i++)
                score += q.at[i] * key.at[i];
            score = sum_lanes<lanes>(score) * scale;
            if constexpr (capped)
                score = score_cap(job) * tanhf(score);
            scores[d] = first + d * stride + strand < part.end ? score : -INFINITY;
            new_peak = fmaxf(new_peak, scores[d]);
        }

        const float kept = fast_exp2(peak - new_peak);
        peak = new_peak;
        total *= kept;
#pragma unroll
        for (float &value : sum.at)
            value *= kept;
#pragma unroll
        for (int d = 0; d < depth; d++) {
            const float weight = fast_exp2(scores[d] - peak);
            const floats value = unpack_octet<f16>(value_bits[d]);
            total += weight;
#pragma unroll
            for (int i = 0; i < octet; i++)
                sum.at[i] += weight * value.at[i];
        }
    }
    write_octet(results[strand].values + col, sum);
    if (col == 0)
        results[strand].peak = peak, results[strand].total = total;
}

/* Up to a warp for each of `heads` query heads. A lone split writes the result itself. */
template <int width, bool capped>
RQ_DEVICE void attend_heads(const attention_job &job, int position, split part, int first_head,
                            int heads, partial<width> *splits, destination out) {
    auto &shared = *shared_memory<token_memory<width>>();
    constexpr int strands = token_memory<width>::strands;
    const int head_warps = chained_warps / heads;
    if (warp_index() < heads)
        prepare_query<width>(job, 0, position, first_head + warp_index(),
                             shared.queries[warp_index()]);
    __syncthreads();

    if (warp_index() < heads * head_warps)
        follow_strands<width, capped>(job, part, shared.queries[warp_index() / head_warps],
                                      part.begin + warp_index() % head_warps * strands,
                                      head_warps * strands,
                                      shared.partials + warp_index() * strands);
    __syncthreads();

    for (int item = int(threadIdx.x); item < heads * width; item += chained_threads) {
        const int head = first_head + item / width, i = item % width;
        if (i >= job.head_dim)
            continue;
        const int count = head_warps * strands;
        const merged all = merge(shared.partials + item / width * count, count, i);
        if (part.count == 1) {
            put_result(job, all, head, i, out);
            continue;
        }
        partial<width> &mine = splits[head * part.count + part.index];
        mine.values[i] = all.value;
        if (i == 0)
            mine.peak = all.peak, mine.total = all.total;
    }
}

/* Whether every other split of the KV head is done, in which case their results are visible. */
template <int width> RQ_DEVICE bool arrives_last(unsigned *arrivals, split part) {
    auto &shared = *shared_memory<token_memory<width>>();
    const unsigned others = part.count - 1;
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        shared.earlier_splits = atomicInc(arrivals + part.kv_head, others); /* wraps to zero */
        __threadfence();
    }
    __syncthreads();
    return shared.earlier_splits == others;
}

template <int width, bool capped>
RQ_CHAINED_KERNEL void attend_token_kernel(const __grid_constant__ attention_job job,
                                           split_scratch scratch, int max_splits, destination out) {
    release_successor();
    const int position = job.sites->position, end = position + 1;
    const int begin = first_visible(job, position), length = end - begin;
    const int span = ceil_div(ceil_div(length, max_splits), split_unit) * split_unit;
    const int count = ceil_div(length, span), group = job.heads / job.kv_heads;
    const auto split_of = [&](int item) {
        const int index = item / job.kv_heads;
        return split{item % job.kv_heads, index, count, begin + index * span,
                     min(begin + (index + 1) * span, end)};
    };
    if (const split part = split_of(int(blockIdx.x));
        job.prefetches && threadIdx.x < 2 && part.index < count)
        prefetch(cached<width>(job, threadIdx.x ? job.value_cache : job.key_cache, part.kv_head,
                               part.begin),
                 min(part.end - part.begin, lookahead) * width * int(sizeof(f16)));
    if (const int i = int(threadIdx.x) * octet; job.prefetches && i < job.head_dim) {
        if (i < job.rotary_dim)
            prefetch_sector(turns_at(job, position) + i);
        if (job.query_norm)
            prefetch_sector(job.query_norm + i), prefetch_sector(job.key_norm + i);
    }
    await_predecessor();

    auto *splits = static_cast<partial<width> *>(scratch.partials);
    for (int item = int(blockIdx.x); item < job.kv_heads * count; item += int(gridDim.x)) {
        const split part = split_of(item);
        if (part.end == end && warp_index() >= chained_warps - 2)
            cache_head<width>(job, 0, position, part.kv_head, warp_index() % 2);
        const int first_head = part.kv_head * group;
        for (int done = 0; done < group; done += chained_warps)
            attend_heads<width, capped>(job, position, part, first_head + done,
                                        min(group - done, chained_warps), splits, out);

        if (count > 1 && arrives_last<width>(scratch.arrivals, part))
            for (int n = int(threadIdx.x); n < group * job.head_dim; n += chained_threads) {
                const int head = first_head + n / job.head_dim, i = n % job.head_dim;
                put_result(job, merge(splits + head * count, count, i), head, i, out);
            }
    }
}

/* Enough to give each processor a split, and few enough that one block merges them quickly. */
static int max_splits(const gpu &gpu, int kv_heads) {
    return int(rq_min(rq_max(gpu.processors / kv_heads, 4), RQ_GPU_SPLITS));
}

void attend_token(gpu &gpu, const attention_job &job, split_scratch scratch, destination out) {
    with_width(job.head_dim, [&](auto width) {
        launch(gpu, "attention",
               job.cap != 0 ? attend_token_kernel<width, true> : attend_token_kernel<width, false>,
               chained_shape(gpu, sizeof(token_memory<width>)), job, scratch,
               max_splits(gpu, job.kv_heads), out);
    });
}

} // namespace rq
