/* Packed rows to floats. */
#include <cstring>

#include "runtime/cuda/kernels/encodings.cuh"
#include "runtime/cuda/kernels/rotation.cuh"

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

/* A block for each row. One too wide for shared memory is rotated where it is wanted, and no table
 * of positions is that wide. */
template <class Chunk>
__global__ __launch_bounds__(flat_threads) void unrotate_kernel(matrix table, rotation turn,
                                                                row_list rows, float scale,
                                                                float *out) {
    out += blockIdx.x * padded(table.cols);
    float *values = table.cols <= max_shared_row ? shared_memory<float>() : out;
    const matrix_row row = row_of(table, rows.at(int(blockIdx.x)));
    for (int index = int(threadIdx.x); index * Chunk::size < table.cols; index += flat_threads) {
        Chunk chunk;
        chunk.load(row, index);
#pragma unroll
        for (int i = 0; i < Chunk::size; i++)
            if (const int col = index * Chunk::size + i; col < table.cols)
                values[col] = chunk.code(i);
    }
    turn.apply<flat_threads>(values, false);
    const float row_scale = unpack<bf16>(row.item<uint16_t>(1, 0), 0);
    for (int col = int(threadIdx.x) * octet; col < table.cols; col += flat_threads * octet) {
        floats x = read_octet(values + col);
        x.multiply(row_scale);
        x.multiply(column_scales(table, 0, col));
        x.multiply(scale);
        if (rows.of_positions)
            x.add(read_octet(out + col), 1);
        write_octet(out + col, x);
    }
}

static void look_up(gpu &gpu, const char *name, const matrix &table, row_list rows, float scale,
                    float *out) {
    with_encoding_if<true>(table, [&](auto chunk) {
        const size_t shared = table.cols <= max_shared_row ? padded(table.cols) * sizeof(float) : 0;
        launch(gpu, name, unrotate_kernel<decltype(chunk)>,
               {dim3(rows.count), flat_threads, shared}, table, rotation(table.cols), rows, scale,
               out);
    });
    with_encoding_if<false>(table, [&](auto chunk) {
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
