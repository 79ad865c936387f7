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

/* A table of positions is added to the stream, and one of tokens starts it. */
template <class Chunk>
__global__ void embed_kernel(matrix table, bool of_positions, float scale, const token_site *sites,
                             int count, float *stream) {
    const int row_chunks = ceil_div(table.cols, Chunk::size);
    const int token = flat_index() / row_chunks, in_row = flat_index() % row_chunks;
    if (token >= count)
        return;
    Chunk chunk;
    chunk.load(row_of(table, of_positions ? sites[token].position : sites[token].token), in_row);
#pragma unroll
    for (int first = 0; first < Chunk::size; first += octet)
        if (const int col = in_row * Chunk::size + first; col < table.cols) {
            float *at = stream + token * padded(table.cols) + col;
            floats x = decode_octet(chunk, first);
            x.multiply(scale);
            if (of_positions)
                x.add(read_octet(at), 1);
            write_octet(at, x);
        }
}

void embed(gpu &gpu, const matrix &tokens, float scale, const matrix *positions,
           const token_site *sites, int count, float *stream) {
    const auto look_up = [&](const matrix &table, bool of_positions, float gain) {
        with_encoding(table, [&](auto chunk) {
            using Chunk = decltype(chunk);
            launch(gpu, "embed", embed_kernel<Chunk>,
                   flat_shape(size_t(count) * ceil_div(table.cols, Chunk::size)), table,
                   of_positions, gain, sites, count, stream);
        });
    };
    look_up(tokens, false, scale);
    if (positions)
        look_up(*positions, true, 1);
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
