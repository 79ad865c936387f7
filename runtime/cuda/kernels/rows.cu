/* The steps between matrix products: all of a batch's, and those of a lone token that its products
 * do not take on. */
#include "runtime/cuda/kernels/common.cuh"

namespace rq {

/* Gives every thread the sum over the block. `warp_sums` serves only one call. */
RQ_DEVICE float sum_block(float mine, float *warp_sums) {
    mine = sum_lanes(mine);
    if (lane_index() == 0)
        warp_sums[warp_index()] = mine;
    __syncthreads();
    float sum = 0;
#pragma unroll
    for (int warp = 0; warp < flat_warps; warp++)
        sum += warp_sums[warp];
    return sum;
}

RQ_DEVICE floats read_centred(const float *row, int col, int cols, float mean) {
    floats x = load_octet(row, col, cols);
#pragma unroll
    for (float &value : x.at)
        value -= mean;
    return x;
}

/* A block for each row. */
template <bool adds>
__global__ void normalize_kernel(const float *rows, rq_norm norm, float epsilon, int cols,
                                 destination out) {
    release_successor();
    await_predecessor();
    const size_t start = blockIdx.x * padded(cols);
    const int first = int(threadIdx.x) * octet, stride = flat_threads * octet;
    auto *warp_sums = shared_memory<float>();
    float mean = 0, gain = 1;
    if (norm.bias) {
        for (int col = first; col < cols; col += stride)
            mean += load_octet(rows + start, col, cols).first(cols - col).sum();
        mean = __fdividef(sum_block(mean, warp_sums), float(cols));
    }
    if (norm.weight) {
        float squares = 0;
        for (int col = first; col < cols; col += stride)
            squares +=
                read_centred(rows + start, col, cols, mean).first(cols - col).sum_of_squares();
        squares = sum_block(squares, warp_sums + flat_warps);
        gain = inverse_rms<1>(&squares, cols, epsilon);
    }
    for (int col = first; col < cols; col += stride) {
        floats x = read_centred(rows + start, col, cols, mean);
        if (norm.weight)
            x.multiply(read_octet(norm.weight + col));
        x.multiply(gain);
        if (norm.bias)
            x.add(read_octet(norm.bias + col), 1);
        if constexpr (adds)
            x.add(load_octet(out.wide + start, col, cols), 1);
        write_octet(out, start + col, x);
    }
}

static launch_shape norm_shape(int count) {
    return step_shape(count, size_t(count) * flat_threads, 2 * flat_warps * sizeof(float));
}

void normalize(gpu &gpu, const float *rows, rq_norm norm, float epsilon, int count, int cols,
               destination out) {
    launch(gpu, "normalize", normalize_kernel<false>, norm_shape(count), rows, norm, epsilon, cols,
           out);
}

void add_normed(gpu &gpu, const float *rows, rq_norm norm, float epsilon, int count, int cols,
                float *stream) {
    launch(gpu, "add_normed", normalize_kernel<true>, norm_shape(count), rows, norm, epsilon, cols,
           destination{stream, nullptr});
}

template <class T>
__global__ void add_bias_kernel(T *rows, const float *bias, int octets, int row_octets) {
    if (flat_index() >= octets)
        return;
    T *at = rows + size_t(flat_index()) * octet;
    floats x = read_octet(at);
    x.add(read_octet(bias + size_t(flat_index() % row_octets) * octet), 1);
    write_octet(at, x);
}

template <class T> void add_bias(gpu &gpu, T *rows, const float *bias, int count, int cols) {
    const int row_octets = ceil_div(cols, octet), octets = count * row_octets;
    launch(gpu, "add_bias", add_bias_kernel<T>, flat_shape(octets), rows, bias, octets, row_octets);
}

template void add_bias(gpu &, float *, const float *, int, int);
template void add_bias(gpu &, bf16 *, const float *, int, int);

__global__ void activate_kernel(activation_terms activation, const bf16 *gate, const bf16 *up,
                                int octets, destination out) {
    if (flat_index() >= octets)
        return;
    const size_t start = size_t(flat_index()) * octet;
    const floats ups = read_octet(up + start);
    floats x = gate ? read_octet(gate + start) : ups;
#pragma unroll
    for (int i = 0; i < octet; i++)
        x.at[i] = gate ? gated(activation, x.at[i], ups.at[i]) : activated(activation, x.at[i]);
    write_octet(out, start, x);
}

void activate(gpu &gpu, activation_terms activation, const bf16 *gate, const bf16 *up, int count,
              int cols, destination out) {
    const int octets = count * ceil_div(cols, octet);
    launch(gpu, "activate", activate_kernel, flat_shape(octets), activation, gate, up, octets, out);
}

__global__ void apply_cap_kernel(float *rows, float cap, int octets) {
    release_successor();
    await_predecessor();
    if (flat_index() >= octets)
        return;
    float *at = rows + size_t(flat_index()) * octet;
    floats x = load_octet(at, 0, octet);
#pragma unroll
    for (float &value : x.at)
        value = cap * tanhf(__fdividef(value, cap));
    write_octet(at, x);
}

void apply_cap(gpu &gpu, float *rows, float cap, int count, int cols) {
    const int octets = count * ceil_div(cols, octet);
    launch(gpu, "apply_cap", apply_cap_kernel, step_shape(count, octets), rows, cap, octets);
}

} // namespace rq
