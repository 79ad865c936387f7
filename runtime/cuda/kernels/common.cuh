/* What the kernels share: launching, reductions, and octets of activations. */
#pragma once

#include <cfloat>
#include <cmath>
#include <type_traits>

#include "runtime/cuda/kernels/ptx.cuh"

namespace rq {

struct launch_shape {
    dim3 blocks;
    int threads;
    size_t shared_bytes = 0;
    bool chained = false; /* it may start early, and calls await_predecessor */
};

/* The kernels of a token take half of each processor: one block of this many threads, with at
 * most 64 registers each. The next kernel waits in the other half, prefetching its weights. */
constexpr int chained_threads = 512, chained_warps = chained_threads / warp_size;
#define RQ_CHAINED_KERNEL __global__ __launch_bounds__(chained_threads, 2)

inline launch_shape chained_shape(const gpu &gpu, size_t shared_bytes) {
    return {dim3(gpu.processors), chained_threads, shared_bytes, true};
}

/* Code for an earlier chip has no wait in it, even when the driver compiles it for a later one. */
template <class Kernel> bool can_await(Kernel *kernel) {
    cudaFuncAttributes compiled;
    return cudaFuncGetAttributes(&compiled, kernel) == cudaSuccess && compiled.ptxVersion >= 90;
}

template <class... Parameters, class... Arguments>
void launch(gpu &gpu, const char *name, void (*kernel)(Parameters...), launch_shape shape,
            const Arguments &...arguments) {
    if (!gpu.wants(name))
        return;
    shape.chained = shape.chained && gpu.chains_launches && can_await(kernel);
    constexpr size_t default_shared_limit = 48 << 10;
    cudaError_t status = cudaSuccess;
    if (shape.shared_bytes > default_shared_limit)
        status =
            cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, 99 << 10);
    /* Neighbours in a chain ask for the same split of L1, with shared memory for both. */
    if (shape.chained && status == cudaSuccess)
        status = cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout, 50);

    cudaLaunchAttribute chain = {};
    chain.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    chain.val.programmaticStreamSerializationAllowed = 1;
    const cudaLaunchConfig_t config = {
        shape.blocks, dim3(shape.threads),    shape.shared_bytes, gpu.stream,
        &chain,       shape.chained ? 1u : 0u};
    if (status == cudaSuccess)
        status = cudaLaunchKernelEx(&config, kernel, arguments...);
    if (!succeeded(status, "launch a kernel", &gpu.failure))
        rq_error_prefix(&gpu.failure, "%s", name);
}

/* For kernels with a thread for each of `count` items. */
constexpr int flat_threads = 256, flat_warps = flat_threads / warp_size;

inline launch_shape flat_shape(size_t count, size_t shared_bytes = 0) {
    return {dim3(unsigned(rq_ceil_div(count, flat_threads))), flat_threads, shared_bytes};
}

/* The same for a kernel that serves one token in a chain, and batches outside one. */
inline launch_shape step_shape(int tokens, size_t count, size_t shared_bytes = 0) {
    launch_shape shape = flat_shape(count, shared_bytes);
    shape.chained = tokens == 1;
    return shape;
}

/* The same for `count` items of each token, whose number is blockIdx.y. */
inline launch_shape token_rows_shape(int tokens, size_t count) {
    launch_shape shape = flat_shape(count);
    shape.blocks.y = tokens;
    return shape;
}

RQ_DEVICE int flat_index() {
    return int(blockIdx.x * flat_threads + threadIdx.x);
}

RQ_DEVICE int lane_index() {
    return int(threadIdx.x % warp_size);
}

RQ_DEVICE int warp_index() {
    return int(threadIdx.x / warp_size);
}

/* Each combines runs of `lanes` neighbours, and gives all of them the result. */
template <int lanes = warp_size, class T> RQ_DEVICE T sum_lanes(T value) {
#pragma unroll
    for (int mask = lanes / 2; mask; mask /= 2)
        value += shuffle_xor(value, mask);
    return value;
}

template <int lanes = warp_size, class T> RQ_DEVICE T max_lanes(T value) {
#pragma unroll
    for (int mask = lanes / 2; mask; mask /= 2)
        value = max(value, shuffle_xor(value, mask));
    return value;
}

/* Whether the others of `count` blocks have all been here, in which case what they wrote is
 * visible. `arrivals` is zero before and afterwards, and `earlier` is in shared memory. */
RQ_DEVICE bool arrives_last(unsigned *arrivals, unsigned count, unsigned &earlier) {
    __syncthreads();
    if (threadIdx.x == 0) {
        __threadfence();
        earlier = atomicInc(arrivals, count - 1);
        __threadfence();
    }
    __syncthreads();
    return earlier == count - 1;
}

/* What a norm multiplies by, from each warp's sum of squares. */
template <int warps> RQ_DEVICE float inverse_rms(const float *squares, int cols, float epsilon) {
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < warps; warp++)
        sum += squares[warp];
    return rsqrtf(__fdividef(sum, float(cols)) + epsilon);
}

RQ_DEVICE float silu(float x) {
    return __fdividef(x, 1 + fast_exp2(x * -float(M_LOG2E)));
}

RQ_DEVICE float activated(activation_terms terms, float x) {
    const float slope = terms.linear + terms.cubic * x * x;
    return __fdividef(x, 1 + fast_exp2(x * slope * -float(M_LOG2E)));
}

/* Unlike fminf, the comparisons keep a NaN. */
RQ_DEVICE float gated(activation_terms terms, float gate, float up) {
    if (const float limit = terms.limit; limit != 0) {
        gate = gate > limit ? limit : gate;
        up = (fabsf(up) > limit ? copysignf(limit, up) : up) + 1;
    }
    return activated(terms, gate) * up;
}

RQ_DEVICE float sigmoid(float x) {
    return __fdividef(1, 1 + fast_exp2(x * -float(M_LOG2E)));
}

/* Bits that order as the floats do. Adding zero makes -0 equal to +0. */
RQ_DEVICE uint32_t ordered_bits(float x) {
    const uint32_t bits = __float_as_uint(x + 0.0f);
    return bits >> 31 ? ~bits : bits | 1u << 31;
}

RQ_DEVICE float from_ordered_bits(uint32_t bits) {
    return __uint_as_float(bits >> 31 ? bits ^ 1u << 31 : ~bits);
}

template <class T> RQ_DEVICE void put(T *to, float value) {
    if constexpr (std::is_same_v<T, float>)
        *to = value;
    else
        *to = T(uint16_t(pack<T>(value, 0)));
}

RQ_DEVICE void put(destination out, size_t at, float value) {
    if (out.wide)
        put(out.wide + at, value);
    if (out.narrow)
        put(out.narrow + at, value);
}

struct floats {
    float at[octet];

    /* Zeroes the padding. It is apart from load_octet so that several loads can be under way. */
    RQ_DEVICE floats first(int count) const {
        floats kept;
#pragma unroll
        for (int i = 0; i < octet; i++)
            kept.at[i] = i < count ? at[i] : 0;
        return kept;
    }

    RQ_DEVICE float dot(const floats &other) const {
        float sum = 0;
#pragma unroll
        for (int i = 0; i < octet; i++)
            sum += at[i] * other.at[i];
        return sum;
    }

    RQ_DEVICE float sum() const {
        float total = 0;
#pragma unroll
        for (float value : at)
            total += value;
        return total;
    }

    RQ_DEVICE float sum_of_squares() const {
        return dot(*this);
    }

    RQ_DEVICE void add(const floats &other, float weight) {
#pragma unroll
        for (int i = 0; i < octet; i++)
            at[i] += weight * other.at[i];
    }

    RQ_DEVICE void multiply(float factor) {
#pragma unroll
        for (float &value : at)
            value *= factor;
    }

    RQ_DEVICE void multiply(const floats &factors) {
#pragma unroll
        for (int i = 0; i < octet; i++)
            at[i] *= factors.at[i];
    }
};

/* Columns [col, col + 8) of a row, or zeros past its padding. */
RQ_DEVICE floats load_octet(const float *row, int col, int cols) {
    if (col >= cols)
        return {};
    const auto *quads = reinterpret_cast<const float4 *>(row + col);
    const float4 low = load_fresh(quads), high = load_fresh(quads + 1);
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
}

template <class T> RQ_DEVICE floats unpack_octet(uint4 bits) {
    return {{unpack<T>(bits.x, 0), unpack<T>(bits.x, 1), unpack<T>(bits.y, 0), unpack<T>(bits.y, 1),
             unpack<T>(bits.z, 0), unpack<T>(bits.z, 1), unpack<T>(bits.w, 0),
             unpack<T>(bits.w, 1)}};
}

template <class T> RQ_DEVICE floats read_octet(const T *from) {
    if constexpr (std::is_same_v<T, float>) {
        const auto *quads = reinterpret_cast<const float4 *>(from);
        const float4 low = quads[0], high = quads[1];
        return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
    } else {
        return unpack_octet<T>(*reinterpret_cast<const uint4 *>(from));
    }
}

template <class T> RQ_DEVICE void write_octet(T *to, const floats &values) {
    const float *x = values.at;
    if constexpr (std::is_same_v<T, float>) {
        reinterpret_cast<float4 *>(to)[0] = {x[0], x[1], x[2], x[3]};
        reinterpret_cast<float4 *>(to)[1] = {x[4], x[5], x[6], x[7]};
    } else {
        *reinterpret_cast<uint4 *>(to) = {pack<T>(x[0], x[1]), pack<T>(x[2], x[3]),
                                          pack<T>(x[4], x[5]), pack<T>(x[6], x[7])};
    }
}

RQ_DEVICE void write_octet(destination out, size_t at, const floats &values) {
    if (out.wide)
        write_octet(out.wide + at, values);
    if (out.narrow)
        write_octet(out.narrow + at, values);
}

} // namespace rq
