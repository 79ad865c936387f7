#include "runtime/cuda/gemm.h"

#include <algorithm>
#include <mutex>
#include <new>
#include <type_traits>
#include <utility>

namespace rq {

static bool succeeded(cublasStatus_t status, const char *action, rq_error *error) {
    return status == CUBLAS_STATUS_SUCCESS ||
           rq_fail(error, "cuBLAS cannot %s: %s", action, cublasGetStatusString(status));
}

/* cublasDestroy waits for the whole GPU, which ruins a graph that any thread is recording. So a
 * handle is never destroyed, but kept for the next device. */
struct blas_handle {
    cublasHandle_t handle;
    blas_handle *next_idle;
};

static std::mutex idle_lock;
static blas_handle *idle_handles;

static blas_handle *borrow_handle(rq_error *error) {
    const std::lock_guard guard(idle_lock);
    if (idle_handles)
        return std::exchange(idle_handles, idle_handles->next_idle);
    auto *fresh = new (std::nothrow) blas_handle{};
    if (fresh ? succeeded(cublasCreate(&fresh->handle), "start", error) : rq_fail_memory(error))
        return fresh;
    delete fresh;
    return nullptr;
}

/* A trellis takes four of these for its weights, three for its inputs, and one to spill. */
static size_t eighth_of(size_t values) {
    return values / 8 / 32 * 32;
}

bool gemm::open(gpu &gpu, gpu_arena &memory, size_t scratch_bytes, rq_error *error) {
    scratch_values = scratch_bytes / sizeof(bf16);
    if (!memory.allocate(&scratch, scratch_values, "dequantized weights", error))
        return false;
    gpu.spill = reinterpret_cast<float *>(scratch + 7 * eighth_of(scratch_values));
    gpu.spill_values = eighth_of(scratch_values) / 2;
    return (blas = borrow_handle(error)) &&
           succeeded(cublasSetStream(blas->handle, gpu.stream), "start", error) &&
           succeeded(
               cublasSetMathMode(blas->handle, CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION),
               "start", error);
}

void gemm::close() {
    const std::lock_guard guard(idle_lock);
    if (blas)
        blas->next_idle = std::exchange(idle_handles, blas);
}

cublasHandle_t gemm::handle() const {
    return blas->handle;
}

/* Slices of about equal size, in whole tiles of cuBLAS where the scratch has room for one. */
static int slice_rows(int rows, size_t room) {
    const size_t tile = room >= 256 ? 256 : 1;
    const size_t slices = rq_ceil_div(rows, room / tile * tile);
    return int(rq_round_up(rq_ceil_div(rows, slices), tile));
}

static destination destination_at(float *outputs) {
    return {outputs, nullptr};
}

static destination destination_at(bf16 *outputs) {
    return {nullptr, outputs};
}

template <class T>
void gemm::multiply_slices(gpu &gpu, const matrix &weights, const bf16 *inputs, int count,
                           T *outputs, bool adds, size_t room) {
    const bool in_place = weights.encoding == find_encoding("bf16");
    if (!in_place && gpu.fuses_small_batches && count <= max_small_batch)
        return multiply_small_batch(gpu, {weights, inputs, count, destination_at(outputs), adds,
                                          reinterpret_cast<float *>(scratch), room / 2});
    const void *dense = in_place ? static_cast<void *>(weights.parts[0].data) : scratch;
    const int pitch =
        in_place ? weights.parts[0].pitch / int(sizeof(bf16)) : dequantized_pitch(weights.cols);
    const int step = in_place ? weights.rows : slice_rows(weights.rows, room / pitch);
    const float alpha = 1, beta = adds ? 1 : 0;
    for (int first = 0; first < weights.rows; first += step) {
        const int rows = std::min(step, weights.rows - first);
        if (!in_place)
            dequantize(gpu, weights, first, rows, scratch);
        /* cuBLAS counts in columns, so to it each of our matrices is its transpose. */
        if (gpu.wants("gemm"))
            succeeded(cublasGemmEx(blas->handle, CUBLAS_OP_T, CUBLAS_OP_N, rows, count,
                                   weights.cols, &alpha, dense, CUDA_R_16BF, pitch, inputs,
                                   CUDA_R_16BF, int(padded(weights.cols)), &beta, outputs + first,
                                   std::is_same_v<T, float> ? CUDA_R_32F : CUDA_R_16BF,
                                   int(padded(weights.rows)), CUBLAS_COMPUTE_32F,
                                   CUBLAS_GEMM_DEFAULT),
                      "multiply", &gpu.failure);
    }
}

template <class T>
void gemm::multiply(gpu &gpu, const matrix &weights, const bf16 *inputs, int count, T *outputs,
                    bool adds) {
    if (!weights.trellis)
        return multiply_slices(gpu, weights, inputs, count, outputs, adds, scratch_values);
    const size_t eighth = eighth_of(scratch_values), pitch = padded(weights.cols);
    if (!gpu.has_room(dequantized_pitch(weights.cols), 3 * eighth))
        return;
    bf16 *rotated = scratch + 4 * eighth;
    const int step = slice_rows(count, 3 * eighth / pitch);
    for (int first = 0; first < count; first += step) {
        const int some = std::min(step, count - first);
        rotate_inputs(gpu, weights, inputs + first * pitch, some, rotated);
        multiply_slices(gpu, weights, rotated, some, outputs + first * padded(weights.rows), adds,
                        4 * eighth);
    }
}

template void gemm::multiply(gpu &, const matrix &, const bf16 *, int, float *, bool);
template void gemm::multiply(gpu &, const matrix &, const bf16 *, int, bf16 *, bool);

} // namespace rq
