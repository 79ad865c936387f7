/* The steps around a mixture's products: choosing experts, fetching them, and adding up. */
#include "runtime/cuda/kernels/common.cuh"

namespace rq {

/* Orders experts or groups by preference, and then by the opposite of their number. No two are
 * equal, and none is zero or all ones, so even NaN logits give distinct experts that exist. */
using rank_key = unsigned long long;

RQ_DEVICE rank_key key_of(float preference, int expert) {
    return rank_key(ordered_bits(preference)) << 32 | uint32_t(RQ_MAX_EXPERTS - expert);
}

RQ_DEVICE int expert_of(rank_key key) {
    return RQ_MAX_EXPERTS - int(uint32_t(key));
}

/* The largest key below `last`, of `count` values. */
template <class Values> RQ_DEVICE rank_key next_key(rank_key last, int count, Values value_of) {
    rank_key best = 0;
    for (int i = lane_index(); i < count; i += warp_size)
        if (const rank_key key = key_of(value_of(i), i); key < last)
            best = max(best, key);
    return max_lanes(best);
}

/* Each turns a lane's logits into what the choice follows, and returns what the scores are over. */
RQ_DEVICE float prefer_by_softmax(int experts, const float *preferences, float &peak) {
    float total = 0;
    for (int e = lane_index(); e < experts; e += warp_size)
        peak = fmaxf(peak, preferences[e]);
    peak = max_lanes(peak);
    for (int e = lane_index(); e < experts; e += warp_size)
        total += expf(preferences[e] - peak);
    return sum_lanes(total);
}

RQ_DEVICE float prefer_by_sigmoid(int experts, float *preferences, const float *bias) {
    float total = 0;
    for (int e = lane_index(); e < experts; e += warp_size) {
        const float score = sigmoid(preferences[e]);
        total += score;
        preferences[e] = score + bias[e];
    }
    total = sum_lanes(total);
    return total == total ? 1 : total;
}

/* A lane finds a group's strength from the logits, since the preferences are other lanes'. */
RQ_DEVICE void drop_weak_groups(const routing_rule &rule, const float *logits, float *preferences) {
    const int groups = int(rule.sizes.groups), members = int(rule.sizes.experts) / groups;
    const auto strength = [&](int group) {
        float best = -INFINITY, second = -INFINITY;
        for (int e = group * members; e < (group + 1) * members; e++) {
            const float preference = sigmoid(load_fresh(logits + e)) + rule.choice_bias[e];
            second = fmaxf(second, fminf(best, preference));
            best = fmaxf(best, preference);
        }
        return best + second;
    };
    rank_key weakest = ~rank_key{0};
    for (int place = 0; place < int(rule.sizes.kept_groups); place++)
        weakest = next_key(weakest, groups, strength);
    for (int e = lane_index(); e < groups * members; e += warp_size)
        if (key_of(strength(e / members), e / members) < weakest)
            preferences[e] = -INFINITY;
}

/* A warp for each token. Lane r ends up with the route of rank r. */
__global__ void route_kernel(routing routing, const __grid_constant__ routing_rule rule,
                             const float *logits, int count) {
    static_assert(RQ_MAX_ROUTES <= warp_size);
    release_successor();
    await_predecessor();
    const rq_mixture_sizes &m = rule.sizes;
    const int token = flat_index() / warp_size, rank = lane_index();
    if (token >= count)
        return;
    logits += token * padded(routing.experts);
    /* Each lane touches only its own. */
    float *preferences = shared_memory<float>() + warp_index() * routing.experts;
    for (int e = lane_index(); e < routing.experts; e += warp_size)
        preferences[e] = load_fresh(logits + e);
    float peak = -INFINITY;
    const float total = m.sigmoid
                            ? prefer_by_sigmoid(routing.experts, preferences, rule.choice_bias)
                            : prefer_by_softmax(routing.experts, preferences, peak);
    if (m.sigmoid && m.kept_groups < m.groups)
        drop_weak_groups(rule, logits, preferences);

    rank_key last = ~rank_key{0};
    int expert = 0;
    for (int place = 0; place < routing.per_token; place++) {
        last = next_key(last, routing.experts, [&](int e) { return preferences[e]; });
        expert = place == rank ? expert_of(last) : expert;
    }
    const float logit = load_fresh(logits + expert);
    const float score = m.sigmoid ? sigmoid(logit) : expf(logit - peak);
    /* Sigmoids can all be zero. */
    const float of_chosen = sum_lanes(rank < routing.per_token ? score : 0) + 1e-20f;
    if (rank >= routing.per_token)
        return;
    const int number = token * routing.per_token + rank;
    const float scale = m.scale * (rule.expert_scales ? rule.expert_scales[expert] : 1);
    routing.routes[number] = {
        uint32_t(expert),
        scale * __fdividef(score, m.renormalize && total == total ? of_chosen : total)};
    if (routing.loads)
        routing.members[expert * count + atomicAdd(routing.loads + expert, 1)] = number;
}

void route(gpu &gpu, const routing &routing, const routing_rule &rule, const float *logits,
           int count) {
    if (routing.loads && gpu.wants("route"))
        gpu.clear(routing.loads, routing.experts * sizeof(int));
    launch_shape shape = step_shape(count, size_t(count) * warp_size,
                                    size_t(flat_warps) * routing.experts * sizeof(float));
    shape.chained &= !routing.loads;
    launch(gpu, "route", route_kernel, shape, routing, rule, logits, count);
}

RQ_DEVICE size_t units_of(const matrix::part &part) {
    return size_t(part.rows) * part.pitch / sizeof(uint4);
}

/* A thread for each 16 bytes of an expert, so that the bus sees long runs and many at once. */
__global__ void fetch_kernel(const __grid_constant__ matrix from, const __grid_constant__ matrix to,
                             routing routing, int first) {
    const unsigned slot = blockIdx.y,
                   expert = routing.loads ? first + slot : routing.routes[slot].expert;
    if (routing.loads && !routing.loads[expert])
        return;
    size_t unit = size_t(blockIdx.x) * flat_threads + threadIdx.x;
#pragma unroll
    for (int p = 0; p < matrix::max_parts; p++) {
        const size_t units = units_of(from.parts[p]);
        if (unit < units) {
            reinterpret_cast<uint4 *>(to.parts[p].data)[slot * units + unit] = load_streaming(
                reinterpret_cast<const uint4 *>(from.parts[p].data) + expert * units + unit);
            return;
        }
        unit -= units;
    }
}

void fetch_experts(gpu &gpu, const matrix &from, const matrix &to, const routing &routing,
                   expert_range range) {
    launch_shape shape = flat_shape(from.bytes() / sizeof(uint4));
    shape.blocks.y = range.count;
    launch(gpu, "fetch", fetch_kernel, shape, from, to, routing, range.first);
}

__global__ void add_expert_bias_kernel(routing routing, bf16 *rows, const float *bias, int cols) {
    const int rank = flat_index() / int(padded(cols) / octet);
    const int col = flat_index() % int(padded(cols) / octet) * octet;
    if (rank >= routing.per_token)
        return;
    const int number = int(blockIdx.y) * routing.per_token + rank;
    bias += size_t(routing.routes[number].expert) * cols + col; /* its rows are not padded */
    bf16 *at = rows + number * padded(cols) + col;
    floats x = read_octet(at);
#pragma unroll
    for (int i = 0; i < octet; i++)
        x.at[i] += col + i < cols ? bias[i] : 0;
    write_octet(at, x);
}

void add_expert_bias(gpu &gpu, const routing &routing, bf16 *rows, const float *bias, int count,
                     int cols) {
    launch(gpu, "add_bias", add_expert_bias_kernel,
           token_rows_shape(count, size_t(routing.per_token) * ceil_div(cols, octet)), routing,
           rows, bias, cols);
}

/* A thread for each octet of the sums. */
template <class T>
__global__ void add_experts_kernel(routing routing, expert_terms<T> terms, int count, int cols,
                                   float *sums) {
    release_successor();
    await_predecessor();
    const int row_octets = ceil_div(cols, octet), token = flat_index() / row_octets;
    if (token >= count)
        return;
    const size_t col = size_t(flat_index() % row_octets) * octet, at = token * padded(cols) + col;
    floats sum = terms.stream ? read_octet(terms.stream + at) : floats{};
#pragma unroll 4
    for (int rank = 0; rank < routing.per_token; rank++) {
        const int number = token * routing.per_token + rank;
        sum.add(read_octet(terms.results + number * padded(cols) + col),
                load_fresh(&routing.routes[number].weight));
    }
    if (terms.shared)
        sum.add(read_octet(terms.shared + at),
                terms.shares ? sigmoid(load_fresh(terms.shares + token * padded(1))) : 1);
    write_octet(sums + at, sum);
}

template <class T>
void add_experts(gpu &gpu, const routing &routing, expert_terms<T> terms, int count, int cols,
                 float *sums) {
    launch(gpu, "add_experts", add_experts_kernel<T>,
           step_shape(count, size_t(count) * ceil_div(cols, octet)), routing, terms, count, cols,
           sums);
}

template void add_experts(gpu &, const routing &, expert_terms<float>, int, int, float *);
template void add_experts(gpu &, const routing &, expert_terms<bf16>, int, int, float *);

} // namespace rq
