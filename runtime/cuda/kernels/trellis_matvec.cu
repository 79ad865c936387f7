/* Matrix-vector products on trellises. Each block first rotates the input for each matrix, and
 * stages it as integers. Half of a warp then takes a row, and each lane a stream at a time. */
#include "runtime/cuda/kernels/inputs.cuh"
#include "runtime/cuda/kernels/pairs.cuh"
#include "runtime/cuda/kernels/rotation.cuh"

namespace rq {

/* As integer_inputs, for a stream. */
struct alignas(16) stream_inputs {
    uint4 values[RQ_STREAM_STEPS];
    float step, total;

    /* Neighbouring lanes each take a step, and whole warps call it together. */
    static RQ_DEVICE void stage(stream_inputs *to, const floats &x) {
        const integer_octet rounded =
            round_octet<RQ_STREAM_STEPS>(x, [](int i) { return column_of_stretch(i); });
        const float total = sum_lanes<RQ_STREAM_STEPS>(x.sum());
        if (!to)
            return;
        to->values[lane_index() % RQ_STREAM_STEPS] = rounded.pairs;
        if (lane_index() % RQ_STREAM_STEPS == 0) {
            to->step = rounded.step;
            to->total = total;
        }
    }

    template <int bits> RQ_DEVICE float dot(const uint8_t *row, int stream) const {
        constexpr int size = ring<bits>::words, reach = ring<bits>::reach(RQ_STREAM_STEPS);
        uint32_t words[reach];
#pragma unroll
        for (int i = 0; i < bits; i++) {
            const uint4 four =
                load_constant(reinterpret_cast<const uint4 *>(row) + stream * bits + i);
            memcpy(words + 4 * i, &four, sizeof four);
        }
#pragma unroll
        for (int i = size; i < reach; i++)
            words[i] = ring<bits>::wrapped(words[i - size]);
        int sums[2] = {};
#pragma unroll
        for (int n = 0; n < RQ_STREAM_STEPS; n++) {
            const uint4 x = values[n];
            sums[0] = dot_quad(ring<bits>::quad(words, n, 0), x.x, x.y, sums[0]);
            sums[1] = dot_quad(ring<bits>::quad(words, n, 1), x.z, x.w, sums[1]);
        }
        return float(sums[0] + sums[1]) * step + total * ring<bits>::offset;
    }
};

static_assert(sizeof(stream_inputs) % 32 == 16);

/* A block's memory holds the warps' sums of squares, each matrix's inputs, and a row of floats. */
struct staging {
    rotation turn;
    int streams, matrices, rows;
    bool prefetches;
    float *spill; /* NULL, or has that memory for each expert, which an earlier kernel fills */

    __host__ __device__ int values() const {
        return chained_warps + matrices * streams * int(sizeof(stream_inputs) / sizeof(float)) +
               int(padded(turn.width));
    }
    RQ_DEVICE float *memory() const {
        return spill ? spill + blockIdx.y * values() : shared_memory<float>();
    }
    RQ_DEVICE stream_inputs *inputs(int matrix) const {
        return reinterpret_cast<stream_inputs *>(memory() + chained_warps) + matrix * streams;
    }
};

/* The norm's weights are applied here, and its scalar to the results. */
RQ_DEVICE void stage_rotated(const matvec_job &job, const staging &plan, int expert) {
    constexpr int block_cols = chained_threads * octet;
    const int cols = plan.turn.width;
    const float *input = job.input + blockIdx.y * job.experts.input_pitch;
    auto *row = reinterpret_cast<float *>(plan.inputs(plan.matrices));
#pragma unroll 1
    for (int m = 0; m < plan.matrices; m++) {
        float squares = 0;
        for (int col = int(threadIdx.x) * octet; col < cols; col += block_cols) {
            floats x = load_octet(input, col, cols);
            squares += x.first(cols - col).sum_of_squares();
            if (job.norm)
                x.multiply(load_octet(job.norm, col, cols));
            x.multiply(column_scales(job.products[m].weights, expert, col));
            write_octet(row + col, x);
        }
        squares = sum_lanes(squares);
        if (lane_index() == 0)
            plan.memory()[warp_index()] = squares;
        plan.turn.apply<chained_threads>(row);
        for (int first = warp_index() * warp_size * octet; first < cols; first += block_cols) {
            const int col = first + lane_index() * octet, stream = col / RQ_STREAM;
            stream_inputs::stage(stream < plan.streams ? plan.inputs(m) + stream : nullptr,
                                 col < cols ? read_octet(row + col).first(cols - col) : floats{});
        }
        __syncthreads();
    }
}

RQ_CHAINED_KERNEL void stage_kernel(const __grid_constant__ matvec_job job, staging plan) {
    release_successor();
    await_predecessor();
    stage_rotated(job, plan, await_expert(job));
}

RQ_DEVICE void prefetch_pair(const matvec_job &job, const staging &plan, int pair, int expert) {
    if (!plan.prefetches || lane_index() >= 2 || pair >= ceil_div(plan.rows, 2))
        return;
    const stacked_row at = locate_in_pair(job, plan.rows, pair, lane_index());
    const matrix &weights = at.product->weights;
    prefetch(row_of(weights, at.row, expert).parts[0], weights.parts[0].pitch);
}

template <int bits>
RQ_CHAINED_KERNEL void trellis_matvec_kernel(const __grid_constant__ matvec_job job, staging plan) {
    const int first_pair = int(warp_index() * gridDim.x + blockIdx.x);
    release_successor();
    const int expert = await_expert(job);
    prefetch_pair(job, plan, first_pair, expert);
    await_predecessor();
    if (!plan.spill)
        stage_rotated(job, plan, expert);
    const float gain =
        job.norm ? inverse_rms<chained_warps>(plan.memory(), plan.turn.width, job.epsilon) : 1;

    for (int pair = first_pair; pair < ceil_div(plan.rows, 2); pair = next_pair(pair)) {
        prefetch_pair(job, plan, next_pair(pair), expert);
        const stacked_row at = locate_in_pair(job, plan.rows, pair, lane_index() / 16);
        const matrix_row row = row_of(at.product->weights, at.row, expert);
        const stream_inputs *inputs = plan.inputs(int(at.product - job.products));
        const float scale = gain * unpack<bf16>(row.item<uint16_t>(1, 0), 0);
        float sum = 0;
#pragma unroll 1
        for (int stream = lane_index() % 16; stream < plan.streams; stream += 16)
            sum += inputs[stream].dot<bits>(row.parts[0], stream);
        finish_pair(job, plan.rows, pair, scale * sum_lanes<16>(sum), lane_index() % 16 == 0);
    }
}

void trellis_matvec(gpu &gpu, const char *name, const matvec_job &job) {
    const matrix &first = job.products[0].weights;
    staging plan = {rotation(first.cols), ceil_div(first.cols, RQ_STREAM), job.count,
                    stacked_rows(job), gpu.prefetches};
    size_t shared = plan.values() * sizeof(float);
    if (plan.values() > max_shared_row) {
        if (!gpu.has_room(size_t(plan.values()) * job.experts.count, gpu.spill_values))
            return;
        plan.spill = gpu.spill;
        shared = 0;
        launch_shape shape = shape_for(gpu, job.experts, 0);
        shape.blocks.x = 1;
        launch(gpu, name, stage_kernel, shape, job, plan);
    }
    with_encoding_if<true>(first, [&](auto chunk) {
        launch(gpu, name, trellis_matvec_kernel<decltype(chunk)::code_bits>,
               shape_for(gpu, job.experts, shared), job, plan);
    });
}

} // namespace rq
