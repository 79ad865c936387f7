/* Packed rows to floats. */
#include <cstring>

#include "runtime/cuda/kernels/encodings.cuh"

namespace rq {

/* A chunk in shared memory. An odd number of 16-byte units keeps neighbours in different banks. */
template <class Chunk, class T> struct decoded_chunk {
    static constexpr int units = Chunk::size * sizeof(T) / sizeof(uint4);
    uint4 at[units | 1];
};

/* A thread decodes a chunk, which is up to 128 bytes of output. The block then writes its chunks
 * from shared memory, so that a warp's stores are contiguous. */
template <class Chunk, class T>
__global__ __launch_bounds__(flat_threads) void dequantize_kernel(matrix weights, int first_row,
                                                                  int row_chunks, int chunks,
                                                                  uint4 *out) {
    using decoded = decoded_chunk<Chunk, T>;
    auto *tile = shared_memory<decoded>();
    const int index = flat_index(), in_row = index % row_chunks;
    Chunk chunk = {};
    if (index < chunks && in_row * Chunk::size < weights.cols)
        chunk.load(row_of(weights, first_row + index / row_chunks), in_row);
#pragma unroll
    for (int first = 0; first < Chunk::size; first += octet)
        write_octet(reinterpret_cast<T *>(tile[threadIdx.x].at) + first,
                    decode_octet(chunk, first));
    __syncthreads();

    const int first_chunk = int(blockIdx.x) * flat_threads;
#pragma unroll
    for (int round = 0; round < decoded::units; round++) {
        const int unit = round * flat_threads + int(threadIdx.x), source = unit / decoded::units;
        if (first_chunk + source < chunks)
            out[size_t(first_chunk) * decoded::units + unit] =
                tile[source].at[unit % decoded::units];
    }
}

template <class T>
void dequantize(gpu &gpu, const matrix &weights, int first_row, int rows, T *out) {
    with_encoding(weights, [&](auto chunk) {
        using Chunk = decltype(chunk);
        const int row_chunks = dequantized_pitch(weights.cols) / Chunk::size;
        launch(
            gpu, "dequantize", dequantize_kernel<Chunk, T>,
            flat_shape(size_t(rows) * row_chunks, flat_threads * sizeof(decoded_chunk<Chunk, T>)),
            weights, first_row, row_chunks, rows * row_chunks, reinterpret_cast<uint4 *>(out));
    });
}

template void dequantize(gpu &, const matrix &, int, int, float *);
template void dequantize(gpu &, const matrix &, int, int, bf16 *);

template <class Chunk>
__global__ void embed_kernel(matrix table, const batch_state *batch, int count, float *stream) {
    const int row_chunks = ceil_div(table.cols, Chunk::size);
    const int token = flat_index() / row_chunks, in_row = flat_index() % row_chunks;
    if (token >= count)
        return;
    Chunk chunk;
    chunk.load(row_of(table, batch->tokens[token]), in_row);
#pragma unroll
    for (int first = 0; first < Chunk::size; first += octet) {
        const int col = in_row * Chunk::size + first;
        if (col < table.cols)
            write_octet(stream + token * padded(table.cols) + col, decode_octet(chunk, first));
    }
}

void embed(gpu &gpu, const matrix &table, const batch_state *batch, int count, float *stream) {
    with_encoding(table, [&](auto chunk) {
        using Chunk = decltype(chunk);
        launch(gpu, "embed", embed_kernel<Chunk>,
               flat_shape(size_t(count) * ceil_div(table.cols, Chunk::size)), table, batch, count,
               stream);
    });
}

int find_encoding(const char *name) {
    int found = -1;
    each_encoding([&](auto chunk, int position) {
        if (strcmp(decltype(chunk)::name, name) == 0)
            found = position;
    });
    return found;
}

} // namespace rq
