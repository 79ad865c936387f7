/* Causal attention for a segment, on the tensor cores. A block takes 64 queries of one head through
 * the cache a tile at a time with a running softmax, so scores never leave the registers.
 *
 * A warp has 16 queries. In every array of sums, a lane holds two neighbouring columns of two
 * rows, eight apart: see multiply_tiles. */
#include "runtime/cuda/kernels/heads.cuh"

namespace rq {

constexpr int batch_warps = 4, batch_threads = batch_warps * warp_size;
constexpr int warp_queries = 16, block_queries = batch_warps * warp_queries;

/* A warp for each query, key and value head of each token. */
template <int width>
__global__ void prepare_heads_kernel(attention_job job, int count, f16 *turned) {
    const int all_heads = job.heads + 2 * job.kv_heads, item = flat_index() / warp_size;
    const int token = item / all_heads, head = item % all_heads;
    if (token >= count)
        return;
    const int position = job.sites[token].position;
    if (head < job.heads)
        prepare_query<width>(job, token, position, head,
                             turned + (size_t(head) * count + token) * width);
    else
        cache_head<width>(job, token, position, (head - job.heads) / 2, (head - job.heads) % 2);
}

template <int width, int height> struct alignas(16) head_tile {
    f16 rows[height][width + octet]; /* the padding spreads a column over the banks */

    /* Heads from `end` on are stale and may not be numbers, so they repeat the last one. */
    RQ_DEVICE void start_loading(const f16 *heads, int first, int end) {
        constexpr int row_threads = width / octet, step = batch_threads / row_threads;
        const int top = int(threadIdx.x) / row_threads;
        const int col = int(threadIdx.x) % row_threads * octet;
#pragma unroll
        for (int row = 0; row < height; row += step)
            start_copy(&rows[top + row][col],
                       heads + unsigned(min(first + top + row, end - 1) * width + col));
    }
};

template <int width> struct batch_memory {
    /* Up to a width of 128, two blocks fit the 100 KB of the smallest processors. */
    static constexpr int positions = width == 64 ? 64 : width == 128 ? 48 : 32;
    head_tile<width, block_queries> queries;
    head_tile<width, positions> keys, values;
};

template <int width> struct running_softmax {
    static constexpr int positions = batch_memory<width>::positions;
    float scores[positions / 8][4];
    float sums[width / 8][4] = {};
    float peaks[2] = {no_peak, no_peak};
    float totals[2] = {}; /* of this lane's columns */

    RQ_DEVICE void score(const batch_memory<width> &shared) {
        const int row = lane_index() % 8, col = lane_index() / 8 * 8;
#pragma unroll
        for (int n = 0; n < positions / 8; n++)
            scores[n][0] = scores[n][1] = scores[n][2] = scores[n][3] = 0;
#pragma unroll
        for (int k = 0; k < width; k += 32) {
            const f16 *query = shared.queries.rows[warp_index() * warp_queries + lane_index() % 16];
            uint32_t left[4], right[4];
            load_tiles<false>(query + k + lane_index() / 16 * 8, left);
            load_tiles<false>(query + k + lane_index() / 16 * 8 + 16, right);
#pragma unroll
            for (int n = 0; n < positions / 8; n++) {
                uint32_t tiles[4];
                load_tiles<false>(&shared.keys.rows[8 * n + row][k + col], tiles);
                multiply_tiles(left, tiles[0], tiles[1], scores[n]);
                multiply_tiles(right, tiles[2], tiles[3], scores[n]);
            }
        }
    }

    /* Afterwards they are scores over the cap. */
    RQ_DEVICE void apply_cap(float scale) {
#pragma unroll
        for (auto &tile : scores)
#pragma unroll
            for (float &value : tile)
                value = tanhf(value * scale);
    }

    /* Hides the columns after `edge`, or else those before it. The edge is that of the warp's first
     * query, and moves one column with each further one. */
    template <bool after> RQ_DEVICE void mask(int edge) {
        const int limit = edge + lane_index() / 4 - lane_index() % 4 * 2;
#pragma unroll
        for (int n = 0; n < positions / 8; n++)
#pragma unroll
            for (int i = 0; i < 4; i++)
                if (const int col = 8 * n + i % 2 - i / 2 * 8; after ? col > limit : col < limit)
                    scores[n][i] = -INFINITY;
    }

    /* Turns the scores of the lane's upper or lower row into weights. The peak is subtracted before
     * the scale applies: the other way round they fuse, and the largest no longer cancels. */
    RQ_DEVICE void weigh(int half, float scale) {
        const int left = 2 * half, right = left + 1;
        float peak = peaks[half];
#pragma unroll
        for (const auto &tile : scores)
            peak = fmaxf(peak, fmaxf(tile[left], tile[right]));
        peak = max_lanes<4>(peak);
        const float kept = fast_exp2((peaks[half] - peak) * scale);
        peaks[half] = peak;
        totals[half] *= kept;
#pragma unroll
        for (auto &tile : sums)
            tile[left] *= kept, tile[right] *= kept;
#pragma unroll
        for (auto &tile : scores) {
            tile[left] = fast_exp2((tile[left] - peak) * scale);
            tile[right] = fast_exp2((tile[right] - peak) * scale);
            totals[half] += tile[left] + tile[right];
        }
    }

    RQ_DEVICE void add(const batch_memory<width> &shared) {
        const int row = lane_index() % 16, col = lane_index() / 16 * 8;
#pragma unroll
        for (int k = 0; k < positions / 16; k++) {
            const float *left = scores[2 * k], *right = scores[2 * k + 1];
            const uint32_t weights[4] = {pack<f16>(left[0], left[1]), pack<f16>(left[2], left[3]),
                                         pack<f16>(right[0], right[1]),
                                         pack<f16>(right[2], right[3])};
#pragma unroll
            for (int n = 0; n < width / 8; n += 2) {
                uint32_t tiles[4];
                load_tiles<true>(&shared.values.rows[16 * k + row][8 * n + col], tiles);
                multiply_tiles(weights, tiles[0], tiles[1], sums[n]);
                multiply_tiles(weights, tiles[2], tiles[3], sums[n + 1]);
            }
        }
    }
};

/* A `simple` layer has no window, no cap and no sinks. */
template <int width, bool simple>
__global__ __launch_bounds__(batch_threads, width <= 128 ? 3 : 2) void attend_batch_kernel(
    attention_job job, int count, const f16 *turned, destination out) {
    auto &shared = *shared_memory<batch_memory<width>>();
    constexpr int positions = batch_memory<width>::positions;
    /* The last queries see the most positions, so their blocks start first. */
    const int head = int(blockIdx.x), block_token = int(gridDim.y - 1 - blockIdx.y) * block_queries;
    const int warp_token = block_token + warp_index() * warp_queries;
    const int token = warp_token + lane_index() / 4, col = lane_index() % 4 * 2;
    const int start = job.sites->position, end = start + min(block_token + block_queries, count);
    const int begin = simple ? 0 : first_visible(job, start + block_token);
    const int kv_head = head / (job.heads / job.kv_heads);
    const f16 *key_cache = cached<width>(job, job.key_cache, kv_head, 0);
    const f16 *value_cache = cached<width>(job, job.value_cache, kv_head, 0);

    shared.queries.start_loading(turned + size_t(head) * count * width, block_token, count);
    shared.keys.start_loading(key_cache, begin, end);
    running_softmax<width> softmax;
    const bool capped = !simple && job.cap != 0;
    const float scale = capped ? scale_under_cap(job) : score_scale(job);

    /* Values load while keys are in use, and the other way round. */
    for (int first = begin; first < end; first += positions) {
        const int last_seen = start + warp_token - first, first_seen = last_seen + 1 - job.window;
        const bool works = warp_token < count && last_seen + warp_queries > 0 &&
                           (simple || first_seen < positions);
        finish_copies();
        __syncthreads();
        shared.values.start_loading(value_cache, first, end);
        if (works)
            softmax.score(shared);
        finish_copies();
        __syncthreads();
        if (first + positions < end)
            shared.keys.start_loading(key_cache, first + positions, end);
        if (!works)
            continue;
        if (capped)
            softmax.apply_cap(scale);
        if (last_seen < positions - 1)
            softmax.template mask<true>(last_seen);
        if (!simple && first_seen + warp_queries > 1)
            softmax.template mask<false>(first_seen);
        softmax.weigh(0, capped ? score_cap(job) : scale);
        softmax.weigh(1, capped ? score_cap(job) : scale);
        softmax.add(shared);
    }

#pragma unroll
    for (int half = 0; half < 2; half++) {
        float total = sum_lanes<4>(softmax.totals[half]);
        if constexpr (!simple)
            total += sunk(job, head, softmax.peaks[half] * (capped ? score_cap(job) : scale));
        const float gain = __fdividef(1, total);
        const size_t at = (token + 8 * half) * padded(job.heads * job.head_dim) +
                          size_t(head) * job.head_dim + col;
#pragma unroll
        for (int n = 0; n < width / 8; n++)
            if (token + 8 * half < count && 8 * n + col < job.head_dim) {
                const auto result = [&](int i) {
                    return softmax.sums[n][2 * half + i] * gain *
                           gate_of(job, token + 8 * half, head, 8 * n + col + i);
                };
                const float2 pair = {result(0), result(1)};
                *reinterpret_cast<uint32_t *>(out.narrow + at + 8 * n) = pack<bf16>(pair.x, pair.y);
                if (out.wide)
                    *reinterpret_cast<float2 *>(out.wide + at + 8 * n) = pair;
            }
    }
}

void attend_batch(gpu &gpu, const attention_job &job, int count, f16 *turned, destination out) {
    const bool simple = job.window == job.context && job.cap == 0 && !job.sinks;
    with_width(job.head_dim, [&](auto width) {
        launch(gpu, "prepare_heads", prepare_heads_kernel<width>,
               flat_shape(size_t(count) * (job.heads + 2 * job.kv_heads) * warp_size), job, count,
               turned);
        launch(gpu, "attention",
               simple ? attend_batch_kernel<width, true> : attend_batch_kernel<width, false>,
               {dim3(job.heads, ceil_div(count, block_queries)), batch_threads,
                sizeof(batch_memory<width>)},
               job, count, turned, out);
    });
}

} // namespace rq
