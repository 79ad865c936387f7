/* The steps around a mixture's products: choosing experts, fetching them, and adding up. */
#include "runtime/cuda/kernels/common.cuh"

namespace rq {

/* Orders experts by logit, and then by the opposite of their number. No two are equal, and none is
 * zero or all ones, so even NaN logits give distinct experts that exist. */
using rank_key = unsigned long long;

RQ_DEVICE rank_key key_of(float logit, int expert) {
    return rank_key(ordered_bits(logit)) << 32 | uint32_t(RQ_MAX_EXPERTS - expert);
}

RQ_DEVICE int expert_of(rank_key key) {
    return RQ_MAX_EXPERTS - int(uint32_t(key));
}

/* A warp for each token. Lane r ends up with the route of rank r. */
__global__ void route_kernel(routing routing, const float *logits, int count) {
    static_assert(RQ_MAX_ROUTES <= warp_size);
    release_successor();
    await_predecessor();
    const int token = flat_index() / warp_size, rank = lane_index();
    if (token >= count)
        return;
    logits += token * padded(routing.experts);
    float *copy = shared_memory<float>() + warp_index() * routing.experts; /* each lane its own */
    float peak = -INFINITY, total = 0;
    for (int e = lane_index(); e < routing.experts; e += warp_size)
        peak = fmaxf(peak, copy[e] = load_fresh(logits + e));
    peak = max_lanes(peak);
    for (int e = lane_index(); e < routing.experts; e += warp_size)
        total += expf(copy[e] - peak);
    total = sum_lanes(total);

    rank_key last = ~rank_key{0};
    int expert = 0;
    for (int place = 0; place < routing.per_token; place++) {
        rank_key best = 0;
        for (int e = lane_index(); e < routing.experts; e += warp_size)
            if (const rank_key key = key_of(copy[e], e); key < last)
                best = max(best, key);
        last = max_lanes(best);
        expert = place == rank ? expert_of(last) : expert;
    }
    const float weight = rank < routing.per_token ? expf(load_fresh(logits + expert) - peak) : 0;
    const float of_chosen = sum_lanes(weight);
    if (rank >= routing.per_token)
        return;
    const int number = token * routing.per_token + rank;
    routing.routes[number] = {
        uint32_t(expert),
        __fdividef(weight, routing.renormalize && total == total ? of_chosen : total)};
    if (routing.loads)
        routing.members[expert * count + atomicAdd(routing.loads + expert, 1)] = number;
}

void route(gpu &gpu, const routing &routing, const float *logits, int count) {
    if (routing.loads && gpu.wants("route"))
        gpu.clear(routing.loads, routing.experts * sizeof(int));
    launch_shape shape = step_shape(count, size_t(count) * warp_size,
                                    size_t(flat_warps) * routing.experts * sizeof(float));
    shape.chained &= !routing.loads;
    launch(gpu, "route", route_kernel, shape, routing, logits, count);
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

/* A thread for each octet of the stream. */
template <class T>
__global__ void add_experts_kernel(routing routing, const T *results, const T *shared,
                                   const float *shares, int count, int cols, float *stream) {
    release_successor();
    await_predecessor();
    const int row_octets = ceil_div(cols, octet), token = flat_index() / row_octets;
    if (token >= count)
        return;
    const size_t col = size_t(flat_index() % row_octets) * octet, at = token * padded(cols) + col;
    floats sum = read_octet(stream + at);
#pragma unroll 4
    for (int rank = 0; rank < routing.per_token; rank++) {
        const int number = token * routing.per_token + rank;
        sum.add(read_octet(results + number * padded(cols) + col),
                load_fresh(&routing.routes[number].weight));
    }
    if (shared)
        sum.add(read_octet(shared + at), sigmoid(load_fresh(shares + token * padded(1))));
    write_octet(stream + at, sum);
}

template <class T>
void add_experts(gpu &gpu, const routing &routing, const T *results, const T *shared,
                 const float *shares, int count, int cols, float *stream) {
    launch(gpu, "add_experts", add_experts_kernel<T>,
           step_shape(count, size_t(count) * ceil_div(cols, octet)), routing, results, shared,
           shares, count, cols, stream);
}

template void add_experts(gpu &, const routing &, const float *, const float *, const float *, int,
                          int, float *);
template void add_experts(gpu &, const routing &, const bf16 *, const bf16 *, const float *, int,
                          int, float *);

} // namespace rq
