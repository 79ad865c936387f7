/* What attention does to a head first. One warp works on one head. */
#pragma once

#include "runtime/cuda/kernels/common.cuh"

namespace rq {

/* The peak of no scores. It is finite, so that the difference of two is not NaN. */
constexpr float no_peak = -FLT_MAX;

/* Calls `visit` with the head's width as a type. */
template <class Visitor> void with_width(int head_dim, Visitor visit) {
    if (rq_gpu_head_width(head_dim) == 64)
        visit(std::integral_constant<int, 64>{});
    else if (rq_gpu_head_width(head_dim) == 128)
        visit(std::integral_constant<int, 128>{});
    else
        visit(std::integral_constant<int, RQ_GPU_MAX_BOUNDED_DIM>{});
}

template <int width>
RQ_DEVICE f16 *cached(const attention_job &job, f16 *cache, int kv_head, int position) {
    return cache + (size_t(kv_head) * job.context + position) * width;
}

/* The power of two that takes a bound to between 2^14 and 2^15. Its limits keep the product of two
 * such gains, and its inverse, within a float. */
RQ_DEVICE float gain_for(float bound) {
    constexpr int bias = 127, limit = 60;
    const int exponent = int(__float_as_uint(bound) >> 23) - bias;
    return __uint_as_float(uint32_t(min(max(14 - exponent, -limit), limit) + bias) << 23);
}

RQ_DEVICE float gain_for(const float *bound) {
    return gain_for(load_constant(bound));
}

/* What a head's sink adds to the sum of exp2(score − peak). */
RQ_DEVICE float sunk(const attention_job &job, int head, float peak) {
    return job.sinks ? fast_exp2(load_constant(job.sinks + head) * float(M_LOG2E) - peak) : 0;
}

/* Takes the product of a query and a key, as they are held, to a score for exp2. */
RQ_DEVICE float score_scale(const attention_job &job) {
    return __fdividef(float(M_LOG2E) * job.scale,
                      gain_for(&job.bounds->query) * gain_for(&job.bounds->key));
}

/* The cap on such a score. */
RQ_DEVICE float score_cap(const attention_job &job) {
    return float(M_LOG2E) * job.cap;
}

/* Takes the product to the score over its cap, which is what tanh takes. */
RQ_DEVICE float scale_under_cap(const attention_job &job) {
    return __fdividef(score_scale(job), score_cap(job));
}

RQ_DEVICE int first_visible(const attention_job &job, int position) {
    return max(position + 1 - job.window, 0);
}

/* A head's elements in pairs: first those that rope turns together, and then the rest. */
struct element_pair {
    int first, second;
};

RQ_DEVICE element_pair pair_of(const attention_job &job, int i) {
    const int turned = job.rotary_dim / 2;
    return i < turned ? element_pair{i * job.pair_step, i * job.pair_step + job.pair_gap}
                      : element_pair{turned + i, job.head_dim / 2 + i};
}

/* Writes a head, padded with zeros, after its norm and its rope. Either may be NULL. */
template <int width, class T>
RQ_DEVICE void turn_head(const attention_job &job, const float *head, const float *norm,
                         const float *turns, float gain, T *out) {
    constexpr int rounds = width / 2 / warp_size;
    const int half = job.head_dim / 2;
    float2 x[rounds] = {};
    float squares = 0;
#pragma unroll
    for (int round = 0; round < rounds; round++) {
        if (const int i = round * warp_size + lane_index(); i < half)
            x[round] = {load_fresh(head + pair_of(job, i).first),
                        load_fresh(head + pair_of(job, i).second)};
        squares += x[round].x * x[round].x + x[round].y * x[round].y;
    }
    if (norm)
        gain *= rsqrtf(__fdividef(sum_lanes(squares), float(job.head_dim)) + job.epsilon);
#pragma unroll
    for (int round = 0; round < rounds; round++)
        if (const int i = round * warp_size + lane_index(); i < half) {
            const element_pair at = pair_of(job, i);
            const bool turning = turns && i < job.rotary_dim / 2;
            const float a = x[round].x * gain * (norm ? load_constant(norm + at.first) : 1);
            const float b = x[round].y * gain * (norm ? load_constant(norm + at.second) : 1);
            const float cosine = turning ? load_constant(turns + at.first) : 1;
            const float sine = turning ? load_constant(turns + at.second) : 0;
            put(out + at.first, a * cosine - b * sine);
            put(out + at.second, b * cosine + a * sine);
        }
    for (int i = job.head_dim + lane_index(); i < width; i += warp_size)
        put(out + i, 0);
}

RQ_DEVICE const float *turns_at(const attention_job &job, int position) {
    return job.turns + size_t(position) * job.rotary_dim;
}

RQ_DEVICE const float *query_of(const attention_job &job, int token, int head) {
    return job.queries + token * padded(job.heads * job.query_stride) +
           size_t(head) * job.query_stride;
}

RQ_DEVICE float own_gate(const attention_job &job, int token, int head, int i) {
    return job.query_stride == job.head_dim
               ? 1
               : sigmoid(load_fresh(query_of(job, token, head) + job.head_dim + i));
}

/* What element i of a head's result is multiplied by: its gate, over the values' gain. */
RQ_DEVICE float gate_of(const attention_job &job, int token, int head, int i) {
    return __fdividef(own_gate(job, token, head, i), gain_for(&job.bounds->value));
}

template <int width, class T>
RQ_DEVICE void prepare_query(const attention_job &job, int token, int position, int head, T *out) {
    turn_head<width>(job, query_of(job, token, head), job.query_norm, turns_at(job, position),
                     gain_for(&job.bounds->query), out);
}

template <int width>
RQ_DEVICE void cache_head(const attention_job &job, int token, int position, int kv_head,
                          bool is_key) {
    const size_t start =
        token * padded(job.kv_heads * job.head_dim) + size_t(kv_head) * job.head_dim;
    turn_head<width>(
        job, (is_key ? job.keys : job.values) + start, is_key ? job.key_norm : nullptr,
        is_key ? turns_at(job, position) : nullptr,
        gain_for(is_key ? &job.bounds->key : &job.bounds->value),
        cached<width>(job, is_key ? job.key_cache : job.value_cache, kv_head, position));
}

} // namespace rq
