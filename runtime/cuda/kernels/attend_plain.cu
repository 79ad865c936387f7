/* Attention for any head, in f32 with a warp for each query. It needs no bounds: each row of its
 * cache is held times its own power of two, whose inverse follows the row's last octet. A row of
 * bytes is followed by its scale likewise. */
#include "runtime/cuda/kernels/heads.cuh"

namespace rq {

/* A lane has one octet of each run of this many elements. */
constexpr int run_elements = warp_size * octet, head_runs = ceil_div(RQ_MAX_HEAD_DIM, run_elements);

/* A lone token's positions are split no finer than this. */
constexpr int least_span = 32;

/* So that the gain of a row of bytes is finite. */
constexpr float least_peak = 1e-30f;

/* A projected head, read through its norm and its rope. Either may be NULL. */
struct head_view {
    const float *elements, *norm, *turns;
    float gain = 1;

    RQ_DEVICE void find_gain(const attention_job &job) {
        float squares = 0;
        for (int i = lane_index(); i < job.head_dim; i += warp_size)
            squares += elements[i] * elements[i];
        gain = rsqrtf(__fdividef(sum_lanes(squares), float(job.head_dim)) + job.epsilon);
    }

    RQ_DEVICE float normed(int i) const {
        return elements[i] * gain * (norm ? norm[i] : 1);
    }

    RQ_DEVICE float at(const attention_job &job, int i) const {
        if (i >= job.head_dim)
            return 0;
        if (!turns || i >= job.rotary_dim)
            return normed(i);
        const int first = i - i / job.pair_gap % 2 * job.pair_gap, second = first + job.pair_gap;
        const float a = normed(first), b = normed(second);
        const float cosine = turns[first], sine = turns[second];
        return i == first ? a * cosine - b * sine : b * cosine + a * sine;
    }
};

template <class T>
RQ_DEVICE T *plain_row(const attention_job &job, f16 *cache, int kv_head, int position) {
    return reinterpret_cast<T *>(cache) +
           (size_t(kv_head) * job.context + position) * (padded(job.head_dim) + octet);
}

template <class T> RQ_DEVICE float &scale_of(const attention_job &job, T *row) {
    return *reinterpret_cast<float *>(row + padded(job.head_dim));
}

RQ_DEVICE floats read_row(const f16 *from) {
    return read_octet(from);
}

RQ_DEVICE floats read_row(const int8_t *from) {
    const uint2 words = *reinterpret_cast<const uint2 *>(from);
    floats codes;
#pragma unroll
    for (int i = 0; i < octet; i++)
        codes.at[i] = float(int8_t((i < 4 ? words.x : words.y) >> i % 4 * 8));
    return codes;
}

/* A warp for each key, and for each value that has a row of its own. */
template <class T>
__global__ void fill_cache_kernel(const __grid_constant__ attention_job job, cache_source source,
                                  int rows, int count) {
    const int token = flat_index() / warp_size / rows, number = flat_index() / warp_size % rows;
    if (token >= count)
        return;
    const bool is_key = number < job.kv_heads;
    const int kv_head = number % job.kv_heads, position = job.sites[token].position;
    float *carried = source.carried;
    if (carried)
        carried += token * source.carried_pitch + size_t(number) * job.head_dim;
    head_view head = {carried, nullptr, nullptr};
    if (job.keys) {
        const size_t start =
            token * padded(job.kv_heads * job.head_dim) + size_t(kv_head) * job.head_dim;
        head = is_key ? head_view{job.keys + start, job.key_norm, turns_at(job, position)}
                      : head_view{job.values + start, nullptr, nullptr};
        if (is_key ? job.key_norm != nullptr : source.norms_values)
            head.find_gain(job);
    }

    constexpr bool in_bytes = std::is_same_v<T, int8_t>;
    float peak = 0, zero = 0; /* or NaN, which no byte could pass on */
    for (int i = lane_index(); i < job.head_dim; i += warp_size) {
        const float element = head.at(job, i);
        peak = fmaxf(peak, fabsf(element));
        zero += 0 * element;
    }
    peak = max_lanes(peak);
    zero = in_bytes ? sum_lanes(zero) : 0;
    const float gain = in_bytes ? INT8_MAX / fmaxf(peak, least_peak) : gain_for(peak);
    T *row = plain_row<T>(job, is_key ? job.key_cache : job.value_cache, kv_head, position);
    for (int i = lane_index(); i < int(padded(job.head_dim)); i += warp_size) {
        const float element = head.at(job, i);
        if constexpr (in_bytes)
            row[i] = int8_t(zero == 0 ? rintf(element * gain) : 0);
        else
            put(row + i, element * gain);
        if (carried && job.keys && i < job.head_dim)
            carried[i] = element;
    }
    if (lane_index() == 0)
        scale_of(job, row) = __fdividef(1, gain) + zero;
}

void fill_plain_cache(gpu &gpu, const attention_job &job, cache_source source, int count) {
    const int rows = job.kv_heads * (job.value_cache == job.key_cache ? 1 : 2);
    launch(gpu, "fill_cache", job.int8_cache ? fill_cache_kernel<int8_t> : fill_cache_kernel<f16>,
           flat_shape(size_t(count) * rows * warp_size), job, source, rows, count);
}

/* A split's softmax is its sums, and then these. */
struct softmax_totals {
    float peak, total;
};

RQ_DEVICE float *sums_of(const attention_job &job, float *partials, int head, int split) {
    return partials + (size_t(head) * RQ_GPU_SPLITS + split) * (padded(job.head_dim) + 4);
}

RQ_DEVICE softmax_totals &totals_of(const attention_job &job, float *sums) {
    return *reinterpret_cast<softmax_totals *>(sums + padded(job.head_dim));
}

RQ_DEVICE void put_result(const attention_job &job, int token, int head, int i, float sum,
                          softmax_totals all, destination out) {
    put(out, token * padded(job.heads * job.head_dim) + size_t(head) * job.head_dim + i,
        __fdividef(sum, all.total + sunk(job, head, all.peak)) * own_gate(job, token, head, i));
}

/* A block's warps are neighbouring heads, which mostly read the same rows. */
template <class T>
__global__ __launch_bounds__(flat_threads) void attend_plain_kernel(
    const __grid_constant__ attention_job job, int count, float *partials, destination out) {
    const int token = flat_index() / warp_size / job.heads;
    const int head = flat_index() / warp_size % job.heads, col = lane_index() * octet;
    if (token >= count)
        return;
    const int position = job.sites[token].position, kv_head = head / (job.heads / job.kv_heads);
    const int visible = first_visible(job, position);
    const int span = ceil_div(position + 1 - visible, int(gridDim.y));
    const int begin = visible + int(blockIdx.y) * span, end = min(begin + span, position + 1);

    head_view view = {query_of(job, token, head), job.query_norm, turns_at(job, position)};
    if (job.query_norm)
        view.find_gain(job);
    floats query[head_runs], sums[head_runs] = {};
#pragma unroll
    for (int i = 0; i < head_runs * octet; i++)
        query[i / octet].at[i % octet] = view.at(job, i / octet * run_elements + col + i % octet);

    softmax_totals all = {no_peak, 0};
    for (int seen = begin; seen < end; seen++) {
        T *key = plain_row<T>(job, job.key_cache, kv_head, seen);
        T *value = plain_row<T>(job, job.value_cache, kv_head, seen);
        float score = 0;
#pragma unroll
        for (int run = 0; run < head_runs; run++)
            if (const int first = run * run_elements + col; first < job.head_dim)
                score += query[run].dot(read_row(key + first));
        score = sum_lanes(score) * scale_of(job, key) * job.scale;
        if (job.cap != 0)
            score = job.cap * tanhf(__fdividef(score, job.cap));
        /* Rounded once, so that the peak less itself is zero however large it is. */
        score = __fmul_rn(score, float(M_LOG2E));

        const float peak = fmaxf(all.peak, score);
        const float kept = fast_exp2(all.peak - peak), weight = fast_exp2(score - peak);
        all = {peak, all.total * kept + weight};
#pragma unroll
        for (int run = 0; run < head_runs; run++)
            if (const int first = run * run_elements + col; first < job.head_dim) {
                sums[run].multiply(kept);
                sums[run].add(read_row(value + first), weight * scale_of(job, value));
            }
    }

#pragma unroll
    for (int n = 0; n < head_runs * octet; n++) {
        const int i = n / octet * run_elements + col + n % octet;
        const float sum = sums[n / octet].at[n % octet];
        if (i < job.head_dim && gridDim.y == 1)
            put_result(job, token, head, i, sum, all, out);
        else if (i < job.head_dim)
            sums_of(job, partials, head, int(blockIdx.y))[i] = sum;
    }
    if (gridDim.y > 1 && lane_index() == 0)
        totals_of(job, sums_of(job, partials, head, int(blockIdx.y))) = all;
}

/* A thread for each element of a lone token's result. */
__global__ void merge_splits_kernel(const __grid_constant__ attention_job job, int splits,
                                    float *partials, destination out) {
    const int head = flat_index() / job.head_dim, i = flat_index() % job.head_dim;
    if (head >= job.heads)
        return;
    softmax_totals all = {no_peak, 0};
    float sum = 0;
    for (int split = 0; split < splits; split++) {
        float *sums = sums_of(job, partials, head, split);
        const softmax_totals own = totals_of(job, sums);
        const float peak = fmaxf(all.peak, own.peak);
        const float kept = fast_exp2(all.peak - peak), added = fast_exp2(own.peak - peak);
        all = {peak, all.total * kept + own.total * added};
        sum = sum * kept + sums[i] * added;
    }
    put_result(job, 0, head, i, sum, all, out);
}

void attend_plain(gpu &gpu, const attention_job &job, int count, split_scratch scratch,
                  destination out) {
    auto *partials = static_cast<float *>(scratch.partials);
    const int splits = count > 1 ? 1 : int(rq_min(ceil_div(job.window, least_span), RQ_GPU_SPLITS));
    launch_shape shape = flat_shape(size_t(count) * job.heads * warp_size);
    shape.blocks.y = splits;
    launch(gpu, "attention",
           job.int8_cache ? attend_plain_kernel<int8_t> : attend_plain_kernel<f16>, shape, job,
           count, partials, out);
    if (splits > 1)
        launch(gpu, "merge_splits", merge_splits_kernel,
               flat_shape(size_t(job.heads) * job.head_dim), job, splits, partials, out);
}

} // namespace rq
