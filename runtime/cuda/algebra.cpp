#include "runtime/cuda/algebra.h"

#include <algorithm>

#include "runtime/cuda/device.h"
#include "runtime/cuda/kernels/calibration.h"

namespace rq::algebra {

static rq_device &device_of(void *device) {
    return *static_cast<rq_device *>(device);
}

static cublasOperation_t operation_on(rq_dense matrix) {
    return matrix.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
}

static void note(gpu &gpu, cublasStatus_t status, const char *action) {
    if (status != CUBLAS_STATUS_SUCCESS)
        rq_fail(&gpu.failure, "cuBLAS cannot %s: %s", action, cublasGetStatusString(status));
}

/* cuBLAS counts in columns, so to it each matrix is its transpose, and the factors change places.
 */
static void multiply(void *device, rq_dense result, float scale, rq_dense left, rq_dense right,
                     bool add) {
    const gpu_scope scope;
    gpu &gpu = device_of(device).gpu;
    if (!gpu.wants("gemm") || !result.rows || !result.cols)
        return;
    const cublasHandle_t handle = device_of(device).gemm.handle();
    const float kept = add ? 1 : 0;
    const cublasStatus_t status = cublasGemmEx(
        handle, operation_on(right), operation_on(left), int(result.cols), int(result.rows),
        int(left.cols), &scale, right.values, CUDA_R_32F, int(right.stride), left.values,
        CUDA_R_32F, int(left.stride), &kept, result.values, CUDA_R_32F, int(result.stride),
        CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
    note(gpu, status, "multiply");
}

/* For the same reason, our lower triangle is its upper one. */
static void add_gram(void *device, rq_dense result, float scale, rq_dense factor) {
    const gpu_scope scope;
    gpu &gpu = device_of(device).gpu;
    const float kept = 1;
    if (gpu.wants("gram") && result.rows)
        note(gpu,
             cublasSsyrk(device_of(device).gemm.handle(), CUBLAS_FILL_MODE_UPPER,
                         operation_on(rq_transposed(factor)), int(result.rows), int(factor.cols),
                         &scale, factor.values, int(factor.stride), &kept, result.values,
                         int(result.stride)),
             "multiply");
}

/* Columns that are transposed are as cuBLAS counts them, so it has the triangle on their left. */
static void solve(void *device, rq_dense triangle, rq_dense columns) {
    const gpu_scope scope;
    gpu &gpu = device_of(device).gpu;
    if (!gpu.wants("solve") || !columns.rows || !columns.cols)
        return;
    const bool on_left = columns.transposed;
    const rq_dense stored = on_left ? rq_transposed(columns) : columns;
    const float scale = 1;
    note(gpu,
         cublasStrsm(device_of(device).gemm.handle(),
                     on_left ? CUBLAS_SIDE_LEFT : CUBLAS_SIDE_RIGHT, CUBLAS_FILL_MODE_UPPER,
                     operation_on(on_left ? rq_transposed(triangle) : triangle),
                     CUBLAS_DIAG_NON_UNIT, int(stored.cols), int(stored.rows), &scale,
                     triangle.values, int(triangle.stride), stored.values, int(stored.stride)),
         "solve");
}

/* By halves, so that nearly all the work is in a few large calls. */
static void factor(void *device, rq_dense matrix) {
    if (matrix.rows <= cholesky_tile)
        return factor_tile(device_of(device).gpu, matrix);
    const size_t half = rq_round_up(matrix.rows / 2, cholesky_tile), rest = matrix.rows - half;
    const rq_dense first = rq_dense_part(matrix, 0, 0, half, half);
    const rq_dense below = rq_dense_part(matrix, half, 0, rest, half);
    const rq_dense second = rq_dense_part(matrix, half, half, rest, rest);
    factor(device, first);
    solve(device, first, rq_transposed(below));
    add_gram(device, second, -1, below);
    factor(device, second);
}

/* Any failure but the matrix's own is left for `finish`. */
static bool cholesky(void *device, rq_dense matrix) {
    const gpu_scope scope;
    gpu &gpu = device_of(device).gpu;
    rq_scratch scratch = {};
    if (!rq_scratch_reserve(&scratch, matrix.rows * sizeof(float), &gpu.failure))
        return false;
    auto *pivots = static_cast<float *>(scratch.data);
    factor(device, matrix);
    gpu.copy_rows(pivots, sizeof(float), matrix.values, (matrix.stride + 1) * sizeof(float),
                  sizeof(float), matrix.rows);
    gpu.note(cudaStreamSynchronize(gpu.stream), "run the kernels");
    const bool ok =
        gpu.failure.status == RQ_OK &&
        std::all_of(pivots, pivots + matrix.rows, [](float pivot) { return pivot > 0; });
    rq_scratch_free(&scratch);
    return ok;
}

static float *allocate(void *device, size_t count, rq_error *error) {
    const gpu_scope scope;
    float *buffer;
    if (!device_of(device).weights.memory.allocate(&buffer, count, "calibration", error))
        return nullptr;
    device_of(device).gpu.clear(buffer, count * sizeof(float));
    return buffer;
}

static void release(void *device) {
    const gpu_scope scope;
    unload(&device_of(device));
}

static void copy(void *device, void *to, const void *from, size_t bytes) {
    const gpu_scope scope;
    device_of(device).gpu.copy(to, from, bytes);
}

static bool finish(void *device, rq_error *error) {
    const gpu_scope scope;
    return device_of(device).gpu.finish(error);
}

/* A kernel, as an entry of a table. */
template <auto kernel, class... Arguments> static void queue(void *device, Arguments... arguments) {
    const gpu_scope scope;
    kernel(device_of(device).gpu, arguments...);
}

static constexpr rq_grid_kernels grids = {queue<move_target>, queue<fit_grids>, queue<feed_errors>,
                                          queue<refit_grids>, queue<descend_codes>};
static constexpr rq_trellis_kernels trellises = {queue<rotate_rows>, queue<fit_streams>,
                                                 queue<round_streams>};

} // namespace rq::algebra

rq_algebra rq::cublas_algebra(rq_device *device) {
    rq_algebra table = {};
    table.device = device;
    table.gemm = algebra::multiply;
    table.add_gram = algebra::add_gram;
    table.cholesky = algebra::cholesky;
    table.solve = algebra::solve;
    table.allocate = algebra::allocate;
    table.release = algebra::release;
    table.copy = algebra::copy;
    table.finish = algebra::finish;
    table.gather = algebra::queue<gather_dense>;
    table.mirror = algebra::queue<mirror_dense>;
    table.grids = &algebra::grids;
    table.trellises = &algebra::trellises;
    return table;
}
