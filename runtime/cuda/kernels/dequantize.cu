/* Packed rows to floats. */
#include <cstring>

#include "runtime/cuda/kernels/encodings.cuh"

namespace rq {

/* A chunk in shared memory. An odd number of 16-byte units keeps neighbours in different banks. */
template <class Chunk> struct decoded_chunk {
    static constexpr int units = Chunk::size * sizeof(bf16) / sizeof(uint4);
    uint4 at[units | 1];
};

/* A thread decodes a chunk, which is up to 64 bytes of output. The block then writes its chunks
 * from shared memory, so that a warp's stores are contiguous. */
template <class Chunk>
__global__ __launch_bounds__(flat_threads) void dequantize_kernel(matrix weights, int first_row,
                                                                  int row_chunks, int chunks,
                                                                  uint4 *out) {
    using decoded = decoded_chunk<Chunk>;
    auto *tile = shared_memory<decoded>();
    const int index = flat_index(), in_row = index % row_chunks;
    Chunk chunk = {};
    if (index < chunks && in_row * Chunk::size < weights.cols)
        chunk.load(row_of(weights, first_row + index / row_chunks), in_row);
#pragma unroll
    for (int first = 0; first < Chunk::size; first += octet)
        write_octet(reinterpret_cast<bf16 *>(tile[threadIdx.x].at) + first,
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

void dequantize(gpu &gpu, const matrix &weights, int first_row, int rows, bf16 *out) {
    with_encoding(weights, [&](auto chunk) {
        using Chunk = decltype(chunk);
        const int row_chunks = dequantized_pitch(weights.cols) / Chunk::size;
        launch(gpu, "dequantize", dequantize_kernel<Chunk>,
               flat_shape(size_t(rows) * row_chunks, flat_threads * sizeof(decoded_chunk<Chunk>)),
               weights, first_row, row_chunks, rows * row_chunks, reinterpret_cast<uint4 *>(out));
    });
}

/* Which rows of a table to decode. */
struct row_list {
    int first, count;
    const token_site *sites; /* NULL for consecutive rows from `first` */
    bool of_positions;       /* these are added to what is there */

    RQ_DEVICE int at(int index) const {
        return !sites ? first + index : of_positions ? sites[index].position : sites[index].token;
    }
};

template <class Chunk>
__global__ void look_up_kernel(matrix table, row_list rows, float scale, float *out) {
    const int row_chunks = ceil_div(table.cols, Chunk::size);
    const int row = flat_index() / row_chunks, in_row = flat_index() % row_chunks;
    if (row >= rows.count)
        return;
    Chunk chunk;
    chunk.load(row_of(table, rows.at(row)), in_row);
#pragma unroll
    for (int first = 0; first < Chunk::size; first += octet)
        if (const int col = in_row * Chunk::size + first; col < table.cols) {
            float *at = out + row * padded(table.cols) + col;
            floats x = decode_octet(chunk, first);
            x.multiply(scale);
            if (rows.of_positions)
                x.add(read_octet(at), 1);
            write_octet(at, x);
        }
}

static void look_up(gpu &gpu, const char *name, const matrix &table, row_list rows, float scale,
                    float *out) {
    with_encoding(table, [&](auto chunk) {
        using Chunk = decltype(chunk);
        launch(gpu, name, look_up_kernel<Chunk>,
               flat_shape(size_t(rows.count) * ceil_div(table.cols, Chunk::size)), table, rows,
               scale, out);
    });
}

void decode_rows(gpu &gpu, const char *name, const matrix &weights, int first_row, int rows,
                 float *out) {
    look_up(gpu, name, weights, {first_row, rows}, 1, out);
}

void embed(gpu &gpu, const matrix &tokens, float scale, const matrix *positions,
           const token_site *sites, int count, float *stream) {
    look_up(gpu, "embed", tokens, {0, count, sites, false}, scale, stream);
    if (positions)
        look_up(gpu, "embed", *positions, {0, count, sites, true}, 1, stream);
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
