/* Matrix-vector products on packed weights, which is where decoding spends its time.
 *
 * Each block first stages the whole input. A warp then takes a pair of rows in each turn, and goes
 * along them in rounds of loads. */
#include <algorithm>

#include "runtime/cuda/kernels/inputs.cuh"
#include "runtime/cuda/kernels/pairs.cuh"

namespace rq {

/* The share of a job that one launch does. */
struct matvec_slice {
    int rows; /* of the stack */
    int first_chunk, cols;
    int chunks, whole_chunks; /* in all, and in rounds that need no check for the row's end */
    int scale_bytes;          /* of a row, to prefetch */
    bool prefetches;
};

/* A warp prefetches a segment of both its rows into L2 while it works on the one before, and its
 * first segment while the previous kernel still runs. That keeps 64 KB on the way for each
 * processor without taking registers. On 132 processors, it is also about as much as memory can
 * deliver in the gap between two kernels. */
constexpr int segment_bytes = 2048;

/* How many chunks of each row a lane loads at once. More would not fit its registers. */
template <class Chunk> constexpr int depth_of = sizeof Chunk::words > 16 ? 1 : 2;

/* Of a chunk, in the first part. */
template <class Chunk> constexpr int head_bytes = int(sizeof Chunk::words) - Chunk::tail_bytes;

/* In whole rounds of a warp's loads. */
template <class Chunk>
constexpr int segment_chunks = segment_bytes / head_bytes<Chunk> / (2 * warp_size) *
                               (2 * warp_size);

/* A warp stages this many columns at a time. */
constexpr int warp_cols = warp_size * octet;

template <class Chunk> constexpr int round_chunks = depth_of<Chunk> *warp_size;

/* Finding a row and finishing it cost as much as a round, so a warp does both for many turns at
 * once: lane 16 · side + turn has that row. The last turn is there only to be prefetched. */
struct row_table {
    static constexpr int turns = 15;
    matrix_row mine;

    static RQ_DEVICE int my_turn() {
        return lane_index() % 16;
    }

    RQ_DEVICE row_table(const matvec_job &job, int rows, int first_pair, int expert) {
        const stacked_row at =
            locate_in_pair(job, rows, next_pair(first_pair, my_turn()), lane_index() / 16);
        mine = row_of(at.product->weights, at.row, expert);
    }

    RQ_DEVICE const uint8_t *part(int p, int turn, int side) const {
        return reinterpret_cast<const uint8_t *>(
            shuffle(reinterpret_cast<uintptr_t>(mine.parts[p]), 16 * side + turn));
    }

    template <class Chunk> RQ_DEVICE matrix_row row(int turn, int side) const {
        matrix_row view = {{part(0, turn, side), part(1, turn, side)},
                           shuffle(mine.group_shift, 16 * side + turn)};
        if constexpr (Chunk::tail_bytes > 0)
            view.parts[2] = part(2, turn, side);
        if constexpr (Chunk::has_row_scale)
            view.scale = shuffle(mine.scale, 16 * side + turn);
        return view;
    }

    RQ_DEVICE void prefetch_part(int p, int turn, unsigned offset, int bytes) const {
        const uint8_t *rows[2] = {part(p, turn, 0) + offset, part(p, turn, 1) + offset};
        if (lane_index() == 0) {
            prefetch(rows[0], bytes);
            prefetch(rows[1], bytes);
        }
    }
};

/* A row's scales come along with its first segment. */
template <class Chunk>
RQ_DEVICE void prefetch_segment(const matvec_job &job, matvec_slice slice, const row_table &table,
                                int turn, int first) {
#pragma unroll
    for (int p = 0; p < matrix::max_parts; p++)
        if (const int code_bytes = p == 0 ? head_bytes<Chunk> : p == 2 ? Chunk::tail_bytes : 0) {
            const int offset = (slice.first_chunk + first) * code_bytes;
            table.prefetch_part(p, turn, offset,
                                min(job.products[0].weights.parts[p].pitch - offset,
                                    segment_chunks<Chunk> * code_bytes));
        }
    if (first == 0 && slice.scale_bytes)
        table.prefetch_part(1, turn, 0, slice.scale_bytes);
}

/* Returns the thread's sum of squares. The norm's weights are applied here and its scalar to the
 * results, which saves a barrier. */
template <class Chunk>
RQ_DEVICE float stage_inputs(const matvec_job &job, matvec_slice slice, int warp,
                             inputs_of<Chunk> *staged) {
    constexpr int block_cols = chained_threads * octet, rounds = max_staged_cols / block_cols;
    const float *input = job.input + blockIdx.y * job.experts.input_pitch;
    floats x[rounds];
#pragma unroll
    for (int round = 0; round < rounds; round++)
        x[round] = load_octet(input, round * block_cols + int(threadIdx.x) * octet, slice.cols);
    inputs_of<Chunk> *mine = staged + threadIdx.x * octet / Chunk::size;
    const int in_chunk = int(threadIdx.x * octet % Chunk::size);
    float squares = 0;
#pragma unroll
    for (int round = 0; round < rounds; round++) {
        const int col = round * block_cols + int(threadIdx.x) * octet;
        if (round * block_cols + warp * warp_cols >= slice.cols)
            break;
        if (job.norm) {
            const floats norm = load_octet(job.norm, col, slice.cols);
            squares += x[round].first(slice.cols - col).sum_of_squares();
            x[round].multiply(norm);
        }
        mine[round * block_cols / Chunk::size].stage(in_chunk, x[round].first(slice.cols - col));
    }
    return squares;
}

/* A lane's first chunk is at `index` of the rows and meets `inputs`. The rows have `left` more. */
template <class Chunk>
RQ_DEVICE void add_round(const matrix_row (&rows)[2], int index, const inputs_of<Chunk> *inputs,
                         int left, float (&sums)[2]) {
    Chunk chunks[depth_of<Chunk>][2] = {};
#pragma unroll
    for (int d = 0; d < depth_of<Chunk>; d++)
        if (d * warp_size < left) {
            chunks[d][0].load(rows[0], index + d * warp_size);
            chunks[d][1].load(rows[1], index + d * warp_size);
        }
    issue_loads();
#pragma unroll
    for (int d = 0; d < depth_of<Chunk>; d++)
        if (d * warp_size < left)
            inputs[d * warp_size].accumulate(chunks[d], sums);
}

/* Lanes below 16 get the first row's product, and the others the second's. */
template <class Chunk>
RQ_DEVICE float dot_pair(const matvec_job &job, matvec_slice slice, const row_table &table,
                         int turn, bool is_last, const inputs_of<Chunk> *staged) {
    constexpr int round = round_chunks<Chunk>, segment = segment_chunks<Chunk>;
    const matrix_row rows[2] = {table.row<Chunk>(turn, 0), table.row<Chunk>(turn, 1)};
    const int skipped = slice.first_chunk + lane_index();
    staged += lane_index();

    float sums[2] = {};
    const auto take_round = [&](int first, int left) {
        if (slice.prefetches && unsigned(first) % segment == 0) {
            if (first + segment < slice.chunks)
                prefetch_segment<Chunk>(job, slice, table, turn, first + segment);
            else if (!is_last)
                prefetch_segment<Chunk>(job, slice, table, turn + 1, 0);
        }
        add_round<Chunk>(rows, skipped + first, staged + first, left, sums);
    };
    int first = 0;
#pragma unroll 1
    for (; first < slice.whole_chunks; first += round)
        take_round(first, round);
#pragma unroll 1
    for (; first < slice.chunks; first += round)
        take_round(first, slice.chunks - first - lane_index());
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
    const int pairs = ceil_div(slice.rows, 2);
    const int warp = shuffle(warp_index(), 0); /* so that its branches are known not to diverge */
    int pair = int(warp * gridDim.x + blockIdx.x);

    release_successor();
    row_table table(job, slice.rows, pair, await_expert(job));
    if (slice.prefetches && pair < pairs)
        prefetch_segment<Chunk>(job, slice, table, 0, 0);
    if (slice.prefetches && job.norm && blockIdx.x == 0 && threadIdx.x == 0)
        prefetch(job.norm, int(padded(slice.cols) * sizeof(float)));
    await_predecessor();

    const float thread_squares = stage_inputs<Chunk>(job, slice, warp, staged);
    if (job.norm) {
        const float warp_squares = sum_lanes(thread_squares);
        if (lane_index() == 0)
            squares[warp] = warp_squares;
    }
    __syncthreads();

    while (pair < pairs) {
        float my_sum = 0;
        int turn = 0;
#pragma unroll 1
        for (; turn < row_table::turns && pair < pairs; turn++) {
            pair = next_pair(pair);
            const float sum = dot_pair<Chunk>(job, slice, table, turn, pair >= pairs, staged);
            my_sum = turn == row_table::my_turn() ? sum : my_sum;
        }
        if (job.norm)
            my_sum *= inverse_rms<chained_warps>(squares, slice.cols, job.epsilon);
        finish_pair(job, slice.rows, next_pair(pair, row_table::my_turn() - turn), my_sum,
                    row_table::my_turn() < turn);
        if (pair < pairs)
            table = row_table(job, slice.rows, pair, await_expert(job));
    }
}

void matvec(gpu &gpu, const char *name, const matvec_job &whole) {
    matvec_job job = whole;
    const matrix &first = job.products[0].weights;
    if (first.trellis)
        return trellis_matvec(gpu, name, job);
    const int rows = stacked_rows(job);
    int scale_bytes = segment_bytes;
    for (int i = 0; i < job.count; i++)
        scale_bytes = std::min(scale_bytes, job.products[i].weights.parts[1].pitch);

    for (int col = 0; col < first.cols; col += max_staged_cols) {
        job.input = whole.input + col;
        with_encoding_if<false>(first, [&](auto chunk) {
            using Chunk = decltype(chunk);
            static_assert(sizeof(inputs_of<Chunk>) % 32 == 16);
            const int cols = int(rq_min(first.cols - col, max_staged_cols));
            matvec_slice slice = {
                rows, col / Chunk::size, cols,          ceil_div(cols, Chunk::size),
                0,    scale_bytes,       gpu.prefetches};
            if (gpu.takes_whole_rounds)
                slice.whole_chunks = slice.chunks - slice.chunks % round_chunks<Chunk>;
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
