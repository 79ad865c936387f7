/* A batch's products with its experts, on the tensor cores, in one launch for a stack.
 *
 * An expert gets too few tokens to pay for a dequantized copy and a call to cuBLAS. So a block
 * decodes a tile of one expert's rows into shared memory, gathers a tile of its routes' inputs, and
 * loads the next two into registers while it multiplies. A route's result does not depend on its
 * place in the tile, so the order of `members` changes no bit. */
#include "runtime/cuda/kernels/encodings.cuh"

namespace rq {

/* A warp takes 16 rows. A thread decodes 32 weights of a row, and gathers 16 inputs of a route. */
constexpr int tile_rows = flat_warps * 16, tile_routes = 64, tile_cols = 64;
constexpr int thread_weights = 32, thread_inputs = 16;

/* Up to this many blocks share a busy expert's routes. */
constexpr int max_route_blocks = 4;

/* The padding spreads a column over the banks. */
struct alignas(16) expert_tiles {
    bf16 weights[tile_rows][tile_cols + octet], inputs[tile_routes][tile_cols + octet];
};

/* A thread's share of both tiles. What lies past the matrix or the routes is zero. */
template <class Chunk> struct tile_share {
    static constexpr int row_threads = tile_cols / thread_weights,
                         route_threads = tile_cols / thread_inputs;
    Chunk chunks[thread_weights / Chunk::size];
    uint4 inputs[thread_inputs / octet];

    static RQ_DEVICE int row() {
        return int(threadIdx.x) / row_threads;
    }
    static RQ_DEVICE int route() {
        return int(threadIdx.x) / route_threads;
    }
    static RQ_DEVICE int weight_col() {
        return int(threadIdx.x) % row_threads * thread_weights;
    }
    static RQ_DEVICE int input_col() {
        return int(threadIdx.x) % route_threads * thread_inputs;
    }

    RQ_DEVICE void load(const matrix_row &weights, const bf16 *input, int first, int cols) {
        *this = {};
#pragma unroll
        for (int c = 0; c < thread_weights / Chunk::size; c++)
            if (first + weight_col() < cols)
                chunks[c].load(weights, (first + weight_col()) / Chunk::size + c);
#pragma unroll
        for (int n = 0; n < thread_inputs / octet; n++)
            if (const int col = first + input_col() + n * octet; input && col < cols)
                inputs[n] = *reinterpret_cast<const uint4 *>(input + col);
    }

    RQ_DEVICE void store(expert_tiles &tiles, int cols_left) const {
#pragma unroll
        for (int i = 0; i < thread_weights; i += octet)
            write_octet(&tiles.weights[row()][weight_col() + i],
                        decode_octet(chunks[i / Chunk::size], i % Chunk::size));
#pragma unroll
        for (int n = 0; n < thread_inputs / octet; n++) {
            const int col = input_col() + n * octet;
            if (col + octet <= cols_left)
                *reinterpret_cast<uint4 *>(&tiles.inputs[route()][col]) = inputs[n];
            else
                write_octet(&tiles.inputs[route()][col],
                            unpack_octet<bf16>(inputs[n]).first(cols_left - col));
        }
    }
};

/* A warp's results, as [16 routes, 8 rows] at a time: see multiply_tiles. */
struct tile_sums {
    float at[tile_routes / 16][2][4] = {};

    RQ_DEVICE void add(const expert_tiles &tiles, int routes) {
#pragma unroll
        for (int k = 0; k < tile_cols; k += 16) {
            uint32_t weights[4], inputs[4];
            load_tiles<false>(&tiles.weights[warp_index() * 16 + lane_index() / 16 * 8 +
                                             lane_index() % 8][k + lane_index() / 8 % 2 * 8],
                              weights);
#pragma unroll
            for (int m = 0; m < tile_routes / 16; m++)
                if (16 * m < routes) {
                    load_tiles<false>(
                        &tiles.inputs[16 * m + lane_index() % 16][k + lane_index() / 16 * 8],
                        inputs);
                    multiply_tiles<bf16>(inputs, weights[0], weights[1], at[m][0]);
                    multiply_tiles<bf16>(inputs, weights[2], weights[3], at[m][1]);
                }
        }
    }

    RQ_DEVICE void write(const experts_job &job, const int *members, int routes,
                         int first_row) const {
#pragma unroll
        for (int eighth = 0; eighth < tile_routes / 8; eighth++) {
            const int route = 8 * eighth + lane_index() / 4;
            if (route >= routes)
                break;
            bf16 *out = job.outputs + members[route] * padded(job.stack.rows);
#pragma unroll
            for (int n = 0; n < 2; n++)
                if (const int row = first_row + 8 * n + lane_index() % 4 * 2; row < job.stack.rows)
                    *reinterpret_cast<uint32_t *>(out + row) = pack<bf16>(
                        at[eighth / 2][n][eighth % 2 * 2], at[eighth / 2][n][eighth % 2 * 2 + 1]);
        }
    }
};

template <class Chunk>
__global__ __launch_bounds__(flat_threads,
                             2) void experts_kernel(const __grid_constant__ experts_job job,
                                                    routing routing, int count) {
    using share = tile_share<Chunk>;
    auto &tiles = *shared_memory<expert_tiles>();
    const int slot = int(blockIdx.z), expert = job.range.first + slot, load = routing.loads[expert];
    const int block_row = int(blockIdx.x) * tile_rows, warp_row = block_row + warp_index() * 16;
    const int rows = job.stack.rows, cols = job.stack.cols;

    for (int done = int(blockIdx.y) * tile_routes; done < load;
         done += int(gridDim.y) * tile_routes) {
        const matrix_row weights = row_of(job.stack, min(block_row + share::row(), rows - 1), slot);
        const int *members = routing.members + expert * count + done, routes = load - done;
        const bf16 *input =
            share::route() < routes
                ? job.inputs + members[share::route()] / job.routes_per_input * padded(cols)
                : nullptr;
        tile_sums sums;
        share next;
        next.load(weights, input, 0, cols);
#pragma unroll 1
        for (int first = 0; first < cols; first += tile_cols) {
            next.store(tiles, cols - first);
            __syncthreads();
            next.load(weights, input, first + tile_cols, cols);
            if (warp_row < rows)
                sums.add(tiles, routes);
            __syncthreads();
        }
        sums.write(job, members, routes, warp_row);
    }
}

void multiply_experts(gpu &gpu, const experts_job &job, const routing &routing, int count) {
    const dim3 blocks(ceil_div(job.stack.rows, tile_rows),
                      unsigned(rq_min(ceil_div(count, tile_routes), max_route_blocks)),
                      job.range.count);
    with_encoding(job.stack, [&](auto chunk) {
        launch(gpu, "experts", experts_kernel<decltype(chunk)>,
               {blocks, flat_threads, sizeof(expert_tiles)}, job, routing, count);
    });
}

} // namespace rq
