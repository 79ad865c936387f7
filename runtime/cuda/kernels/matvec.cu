/* Matrix-vector products on packed weights, which is where decoding spends its time.
 *
 * Each block first stages the whole input. */
#include "runtime/cuda/kernels/inputs.cuh"
#include "runtime/cuda/kernels/pairs.cuh"

namespace rq {

/* The share of a job that one launch does. */
struct matvec_slice {
    int rows; /* of the stack */
    int first_chunk, cols;
    int expert; /* of the block, which finds it out itself */
    bool prefetches;
};

/* A warp prefetches a segment of both its rows into L2 while it works on the one before, and its
 * first segment while the previous kernel still runs. That keeps 64 KB on the way for each
 * processor without taking registers. On 132 processors, it is also about as much as memory can
 * deliver in the gap between two kernels. */
constexpr int segment_bytes = 2048;

/* How many chunks of each row a lane loads at once. More would not fit its registers. */
template <class Chunk>
constexpr int depth_of = Chunk::is_integer && sizeof Chunk::words > 16 ? 1 : 2;

/* Of a chunk, in the first part. */
template <class Chunk> constexpr int head_bytes = int(sizeof Chunk::words) - Chunk::tail_bytes;

/* In whole rounds of a warp's loads. */
template <class Chunk>
constexpr int segment_chunks = segment_bytes / head_bytes<Chunk> / (2 * warp_size) *
                               (2 * warp_size);

/* A warp stages this many columns at a time. */
constexpr int warp_cols = warp_size * octet;

/* A row's scales come along with its first segment. */
template <class Chunk>
RQ_DEVICE void prefetch_segment(const matvec_job &job, matvec_slice slice, int pair, int first) {
    if (!slice.prefetches || lane_index() >= 2 || pair >= ceil_div(slice.rows, 2))
        return;
    const stacked_row at = locate_in_pair(job, slice.rows, pair, lane_index());
    const matrix &weights = at.product->weights;
    const matrix_row row = row_of(weights, at.row, slice.expert);
#pragma unroll
    for (int p = 0; p < matrix::max_parts; p++) {
        const int code_bytes = p == 0 ? head_bytes<Chunk> : p == 2 ? Chunk::tail_bytes : 0;
        const int offset = (slice.first_chunk + first) * code_bytes, pitch = weights.parts[p].pitch;
        if (code_bytes)
            prefetch(row.parts[p] + offset,
                     min(pitch - offset, segment_chunks<Chunk> * code_bytes));
        else if (first == 0 && weights.parts[p].data)
            prefetch(row.parts[p], min(pitch, segment_bytes));
    }
}

/* Returns the thread's sum of squares. The norm's weights are applied here and its scalar to the
 * results, which saves a barrier. */
template <class Chunk>
RQ_DEVICE float stage_inputs(const matvec_job &job, matvec_slice slice, inputs_of<Chunk> *staged) {
    constexpr int block_cols = chained_threads * octet, rounds = max_staged_cols / block_cols;
    const float *input = job.input + blockIdx.y * job.experts.input_pitch;
    floats x[rounds];
#pragma unroll
    for (int round = 0; round < rounds; round++)
        x[round] = load_octet(input, round * block_cols + int(threadIdx.x) * octet, slice.cols);
    float squares = 0;
#pragma unroll
    for (int round = 0; round < rounds; round++) {
        const int col = round * block_cols + int(threadIdx.x) * octet;
        if (col / warp_cols * warp_cols >= slice.cols)
            break;
        if (job.norm) {
            const floats norm = load_octet(job.norm, col, slice.cols);
            squares += x[round].first(slice.cols - col).sum_of_squares();
            x[round].multiply(norm);
        }
        staged[col / Chunk::size].stage(col % Chunk::size, x[round].first(slice.cols - col));
    }
    return squares;
}

/* Lanes below 16 get the first row's product, and the others the second's. */
template <class Chunk>
RQ_DEVICE float dot_pair(const matvec_job &job, matvec_slice slice, int pair,
                         const inputs_of<Chunk> *staged) {
    constexpr int segment = segment_chunks<Chunk>, depth = depth_of<Chunk>;
    const int skipped = slice.first_chunk, count = ceil_div(slice.cols, Chunk::size);
    matrix_row rows[2];
#pragma unroll
    for (int side = 0; side < 2; side++) {
        const stacked_row at = locate_in_pair(job, slice.rows, pair, side);
        rows[side] = row_of(at.product->weights, at.row, slice.expert);
        pin(rows[side].parts[0]);
        pin(rows[side].parts[1]);
        if constexpr (Chunk::tail_bytes > 0)
            pin(rows[side].parts[2]);
    }

    float sums[2] = {};
#pragma unroll 1
    for (int first = 0; first < count; first += depth * warp_size) {
        if (first % segment == 0) {
            const bool ends_row = first + segment >= count;
            prefetch_segment<Chunk>(job, slice, ends_row ? next_pair(pair) : pair,
                                    ends_row ? 0 : first + segment);
        }
        Chunk chunks[depth][2] = {};
#pragma unroll
        for (int d = 0; d < depth; d++)
            if (const int index = first + d * warp_size + lane_index(); index < count) {
                chunks[d][0].load(rows[0], skipped + index);
                chunks[d][1].load(rows[1], skipped + index);
            }
#pragma unroll
        for (int d = 0; d < depth; d++)
            if (const int index = first + d * warp_size + lane_index(); index < count)
                staged[index].accumulate(chunks[d], sums);
    }
    if constexpr (Chunk::has_divisor) {
        sums[0] /= rows[0].scale;
        sums[1] /= rows[1].scale;
    }
    const bool second = lane_index() >= 16;
    return sum_lanes<16>((second ? sums[1] : sums[0]) +
                         shuffle_xor(second ? sums[0] : sums[1], 16));
}

template <class Chunk>
RQ_CHAINED_KERNEL void matvec_kernel(const __grid_constant__ matvec_job job, matvec_slice slice) {
    auto *squares = shared_memory<float>();
    auto *staged = reinterpret_cast<inputs_of<Chunk> *>(squares + chained_warps);
    const int first_pair = int(warp_index() * gridDim.x + blockIdx.x);

    release_successor();
    slice.expert = int(blockIdx.y);
    if (job.experts.routes && !job.experts.fetched) {
        await_predecessor();
        slice.expert = int(load_fresh(&job.experts.routes[blockIdx.y].expert));
    }
    prefetch_segment<Chunk>(job, slice, first_pair, 0);
    if (slice.prefetches && job.norm && blockIdx.x == 0 && threadIdx.x == 0)
        prefetch(job.norm, int(padded(slice.cols) * sizeof(float)));
    await_predecessor();

    const float thread_squares = stage_inputs<Chunk>(job, slice, staged);
    if (job.norm) {
        const float warp_squares = sum_lanes(thread_squares);
        if (lane_index() == 0)
            squares[warp_index()] = warp_squares;
    }
    __syncthreads();
    const float gain = job.norm ? inverse_rms<chained_warps>(squares, slice.cols, job.epsilon) : 1;

    for (int pair = first_pair; pair < ceil_div(slice.rows, 2); pair = next_pair(pair))
        finish_pair(job, slice.rows, pair, gain * dot_pair<Chunk>(job, slice, pair, staged));
}

void matvec(gpu &gpu, const char *name, const matvec_job &whole) {
    matvec_job job = whole;
    const matrix &first = job.products[0].weights;
    if (first.trellis)
        return trellis_matvec(gpu, name, job);
    const int rows = stacked_rows(job);

    for (int col = 0; col < first.cols; col += max_staged_cols) {
        job.input = whole.input + col;
        with_encoding_if<false>(first, [&](auto chunk) {
            using Chunk = decltype(chunk);
            static_assert(sizeof(inputs_of<Chunk>) % 32 == 16);
            const matvec_slice slice = {rows, col / Chunk::size,
                                        int(rq_min(first.cols - col, max_staged_cols)), 0,
                                        gpu.prefetches};
            const size_t chunks = rq_round_up(slice.cols, warp_cols) / Chunk::size;
            const size_t shared = chained_warps * sizeof(float) + chunks * sizeof(inputs_of<Chunk>);
            launch(gpu, name, matvec_kernel<Chunk>, shape_for(gpu, job.experts, shared), job,
                   slice);
        });
        job.end = matvec_job::add;
        for (matvec_job::product &product : job.products)
            product.bias = nullptr;
    }
}

} // namespace rq
