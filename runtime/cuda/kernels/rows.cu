/* The steps between the matrix products of a batch. */
#include "runtime/cuda/kernels/common.cuh"

namespace rq {

/* A block for each row. */
__global__ void normalize_kernel(const float *rows, const float *norm, float epsilon, int cols,
                                 bf16 *out) {
    const size_t start = blockIdx.x * padded(cols);
    const int first = int(threadIdx.x) * octet, stride = flat_threads * octet;
    float gain = 1;
    if (norm) {
        auto *squares = shared_memory<float>();
        float sum = 0;
        for (int col = first; col < cols; col += stride)
            sum += read_octet(rows + start + col).first(cols - col).sum_of_squares();
        sum = sum_lanes(sum);
        if (lane_index() == 0)
            squares[warp_index()] = sum;
        __syncthreads();
        gain = inverse_rms<flat_warps>(squares, cols, epsilon);
    }
    for (int col = first; col < cols; col += stride) {
        floats x = read_octet(rows + start + col);
        if (norm)
            x.multiply(read_octet(norm + col));
#pragma unroll
        for (float &value : x.at)
            value *= gain;
        write_octet(out + start + col, x);
    }
}

void normalize(gpu &gpu, const float *rows, const float *norm, float epsilon, int count, int cols,
               bf16 *out) {
    launch(gpu, "normalize", normalize_kernel,
           {dim3(count), flat_threads, flat_warps * sizeof(float)}, rows, norm, epsilon, cols, out);
}

template <class T>
__global__ void add_bias_kernel(T *rows, const float *bias, int octets, int row_octets) {
    if (flat_index() >= octets)
        return;
    T *at = rows + size_t(flat_index()) * octet;
    floats x = read_octet(at);
    const floats added = read_octet(bias + size_t(flat_index() % row_octets) * octet);
#pragma unroll
    for (int i = 0; i < octet; i++)
        x.at[i] += added.at[i];
    write_octet(at, x);
}

template <class T> void add_bias(gpu &gpu, T *rows, const float *bias, int count, int cols) {
    const int row_octets = ceil_div(cols, octet), octets = count * row_octets;
    launch(gpu, "add_bias", add_bias_kernel<T>, flat_shape(octets), rows, bias, octets, row_octets);
}

template void add_bias(gpu &, float *, const float *, int, int);
template void add_bias(gpu &, bf16 *, const float *, int, int);

__global__ void apply_gate_kernel(bf16 *gate, const bf16 *up, int octets) {
    if (flat_index() >= octets)
        return;
    const size_t start = size_t(flat_index()) * octet;
    floats x = read_octet(gate + start);
#pragma unroll
    for (float &value : x.at)
        value = silu(value);
    x.multiply(read_octet(up + start));
    write_octet(gate + start, x);
}

void apply_gate(gpu &gpu, bf16 *gate, const bf16 *up, int count, int cols) {
    const int octets = count * ceil_div(cols, octet);
    launch(gpu, "apply_gate", apply_gate_kernel, flat_shape(octets), gate, up, octets);
}

} // namespace rq
