/* Attention for one token, in one launch whose shape does not depend on the position.
 *
 * A block takes one split of the visible positions of one KV head, with all the query heads that
 * share that KV head, so the cache is read from memory once. The last block to finish a KV head
 * merges the splits. The `Way` through a split is by_tiles, or else the simpler by_strands. */
#include "runtime/cuda/kernels/position_tiles.cuh"
#include "runtime/cuda/kernels/strands.cuh"

namespace rq {

/* Two neighbouring elements of a head. */
struct merged {
    float2 values;
    float peak, total;
};

template <int width> RQ_DEVICE merged merge(const partial<width> *partials, int count, int i) {
    merged all = {{0, 0}, no_peak, 0};
#pragma unroll 4
    for (int n = 0; n < count; n++) {
        const float2 values = *reinterpret_cast<const float2 *>(partials[n].values + i);
        const float peak = fmaxf(all.peak, partials[n].peak);
        const float kept = fast_exp2(all.peak - peak), added = fast_exp2(partials[n].peak - peak);
        all = {{all.values.x * kept + values.x * added, all.values.y * kept + values.y * added},
               peak,
               all.total * kept + partials[n].total * added};
    }
    return all;
}

RQ_DEVICE void put_result(const attention_job &job, merged all, int head, int i, destination out) {
    const float total = all.total + sunk(job, head, all.peak);
    const int at = head * job.head_dim + i;
    put(out, at, __fdividef(all.values.x, total) * gate_of(job, 0, head, i));
    put(out, at + 1, __fdividef(all.values.y, total) * gate_of(job, 0, head, i + 1));
}

/* A lone split writes the result itself. */
template <class Way, int width = Way::width>
RQ_DEVICE void attend_heads(const attention_job &job, int position, split part, int first_head,
                            int heads, partial<width> *splits, destination out) {
    auto &shared = *shared_memory<token_memory<width>>();
    for (int head = warp_index(); head < heads; head += Way::threads / warp_size)
        prepare_query<width>(job, 0, position, first_head + head, shared.queries[head]);
    __syncthreads();
    Way::attend(job, part, heads);
    __syncthreads();

    const int shares = Way::shares(heads);
    for (int item = 2 * int(threadIdx.x); item < heads * width; item += 2 * Way::threads) {
        const int head = first_head + item / width, i = item % width;
        if (i >= job.head_dim)
            continue;
        const merged all = merge(shared.partials + item / width * shares, shares, i);
        if (part.count == 1) {
            put_result(job, all, head, i, out);
            continue;
        }
        partial<width> &mine = splits[head * part.count + part.index];
        *reinterpret_cast<float2 *>(mine.values + i) = all.values;
        if (i == 0)
            mine.peak = all.peak, mine.total = all.total;
    }
}

template <class Way>
__global__ __launch_bounds__(Way::threads,
                             2) void attend_token_kernel(const __grid_constant__ attention_job job,
                                                         split_scratch scratch, destination out) {
    constexpr int width = Way::width, warps = Way::threads / warp_size;
    release_successor();
    const int position = job.sites->position, end = position + 1;
    const int begin = first_visible(job, position), length = end - begin;
    const int span =
        max(ceil_div(ceil_div(length, int(gridDim.y)), Way::span_unit) * Way::span_unit,
            int{Way::least_span});
    const int count = ceil_div(length, span), group = job.heads / job.kv_heads;
    const int index = int(blockIdx.y), first = begin + index * span;
    const split part = {int(blockIdx.x), index, count, first, min(first + span, end)};
    if (job.prefetches && threadIdx.x < 2 && index < count)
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
    if (index >= count)
        return;

    auto &shared = *shared_memory<token_memory<width>>();
    auto *splits = static_cast<partial<width> *>(scratch.partials);
    if (part.end == end && warp_index() >= warps - 2)
        cache_head<width>(job, 0, position, part.kv_head, warp_index() % 2);
    const int first_head = part.kv_head * group;
    int done = 0;
    do
        attend_heads<Way>(job, position, part, first_head + done, min(group - done, heads_at_once),
                          splits, out);
    while (Way::takes_any_group && (done += heads_at_once) < group);

    if (count > 1 && arrives_last(scratch.arrivals + part.kv_head, count, shared.earlier_splits))
        for (int n = 2 * int(threadIdx.x); n < group * job.head_dim; n += 2 * Way::threads) {
            const int head = first_head + n / job.head_dim, i = n % job.head_dim;
            put_result(job, merge(splits + head * count, count, i), head, i, out);
        }
}

/* Enough to give each processor a split, and few enough that one block merges them quickly. */
static int max_splits(const gpu &gpu, int kv_heads) {
    return int(rq_min(rq_max(gpu.processors / kv_heads, 4), RQ_GPU_SPLITS));
}

template <template <int, bool> class Way>
static void attend_by(gpu &gpu, const attention_job &job, split_scratch scratch, destination out) {
    with_width(job.head_dim, [&](auto width) {
        using uncapped = Way<width, false>;
        const size_t shared_bytes =
            offsetof(token_memory<width>, partials) +
            uncapped::most_partials(job.heads / job.kv_heads) * sizeof(partial<width>);
        const dim3 blocks(job.kv_heads, max_splits(gpu, job.kv_heads));
        launch(gpu, "attention",
               job.cap != 0 ? attend_token_kernel<Way<width, true>> : attend_token_kernel<uncapped>,
               {blocks, uncapped::threads, shared_bytes, true}, job, scratch, out);
    });
}

void attend_token(gpu &gpu, const attention_job &job, split_scratch scratch, destination out) {
    if (gpu.attends_by_tiles && job.heads / job.kv_heads <= heads_at_once)
        attend_by<by_tiles>(gpu, job, scratch, out);
    else
        attend_by<by_strands>(gpu, job, scratch, out);
}

} // namespace rq
