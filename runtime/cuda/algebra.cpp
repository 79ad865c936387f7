#include "runtime/cuda/algebra.h"

#include "runtime/cuda/device.h"

namespace rq::algebra {

static rq_device &device_of(void *device) {
    return *static_cast<rq_device *>(device);
}

static cublasOperation_t operation_on(rq_dense matrix) {
    return matrix.transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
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
    if (status != CUBLAS_STATUS_SUCCESS)
        rq_fail(&gpu.failure, "cuBLAS cannot multiply: %s", cublasGetStatusString(status));
}

static void add_gram(void *device, rq_dense result, float scale, rq_dense factor) {
    multiply(device, result, scale, factor, rq_transposed(factor), true);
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

static void copy(void *device, float *to, const float *from, size_t count) {
    const gpu_scope scope;
    device_of(device).gpu.copy(to, from, count * sizeof(float));
}

static bool finish(void *device, rq_error *error) {
    const gpu_scope scope;
    return device_of(device).gpu.finish(error);
}

} // namespace rq::algebra

rq_algebra rq::cublas_algebra(rq_device *device) {
    rq_algebra table = {};
    table.device = device;
    table.gemm = algebra::multiply;
    table.add_gram = algebra::add_gram;
    table.allocate = algebra::allocate;
    table.release = algebra::release;
    table.copy = algebra::copy;
    table.finish = algebra::finish;
    return table;
}
