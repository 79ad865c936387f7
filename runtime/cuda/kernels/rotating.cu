/* Rotating whole batches of rows for a trellis, a block for each. */
#include "runtime/cuda/kernels/calibration.h"
#include "runtime/cuda/kernels/rotation.cuh"

namespace rq {

/* The tokens of a batch, or its routes. */
struct input_rows {
    const bf16 *inputs;
    int count;
    const rq_route *routes; /* NULL for a lone matrix */
    int routes_per_input;
    expert_range range;
};

__global__ __launch_bounds__(flat_threads) void rotate_inputs_kernel(matrix weights, rotation turn,
                                                                     input_rows rows, float *spill,
                                                                     bf16 *out) {
    const int cols = weights.cols;
    float *values = spill ? spill + blockIdx.x * padded(cols) : shared_memory<float>();
    for (int index = int(blockIdx.x); index < rows.count; index += int(gridDim.x)) {
        const int expert = rows.routes ? int(rows.routes[index].expert) - rows.range.first : 0;
        if (expert < 0 || expert >= rows.range.count)
            continue;
        const bf16 *input = rows.inputs + index / rows.routes_per_input * padded(cols);
        for (int col = int(threadIdx.x) * octet; col < cols; col += flat_threads * octet) {
            floats x = read_octet(input + col);
            x.multiply(column_scales(weights, expert, col));
            write_octet(values + col, x);
        }
        turn.apply<flat_threads>(values);
        for (int col = int(threadIdx.x) * octet; col < cols; col += flat_threads * octet)
            write_octet(out + index * padded(cols) + col, read_octet(values + col));
    }
}

static void rotate(gpu &gpu, const matrix &weights, const input_rows &rows, bf16 *out) {
    const size_t pitch = padded(weights.cols);
    const bool spills = weights.cols > max_shared_row;
    if (spills && !gpu.has_room(pitch, gpu.spill_values))
        return;
    const auto blocks =
        unsigned(spills ? rq_min(rows.count, gpu.spill_values / pitch) : rows.count);
    launch(gpu, "rotate", rotate_inputs_kernel,
           {dim3(blocks), flat_threads, spills ? 0 : pitch * sizeof(float)}, weights,
           rotation(weights.cols), rows, spills ? gpu.spill : nullptr, out);
}

void rotate_inputs(gpu &gpu, const matrix &weights, const bf16 *inputs, int count, bf16 *out) {
    rotate(gpu, weights, {inputs, count, nullptr, 1, {0, 1}}, out);
}

void rotate_routes(gpu &gpu, const experts_job &job, const routing &routing, int count, bf16 *out) {
    rotate(gpu, job.stack,
           {job.inputs, count * routing.per_token, routing.routes, job.routes_per_input, job.range},
           out);
}

__global__ __launch_bounds__(flat_threads) void rotate_rows_kernel(rq_dense rows, rotation turn,
                                                                   const float *factors) {
    float *row = rows.values + blockIdx.x * rows.stride;
    for (int col = int(threadIdx.x); col < turn.width; col += flat_threads)
        row[col] *= factors[col];
    turn.apply<flat_threads>(row);
}

void rotate_rows(gpu &gpu, rq_dense rows, const float *factors) {
    launch(gpu, "rotate", rotate_rows_kernel, {dim3(unsigned(rows.rows)), flat_threads}, rows,
           rotation(rows.cols), factors);
}

} // namespace rq
