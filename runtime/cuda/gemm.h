/* Products with many inputs: dequantize a slice of rows, then cuBLAS. A small batch would not repay
 * that, and has a kernel of its own.
 *
 * Operands are bf16, which no activation overflows, and sums are f32. */
#pragma once

#include <cublas_v2.h>

#include "runtime/cuda/kernels/kernels.h"

namespace rq {

/* Starts zeroed. */
struct gemm {
    struct blas_handle *blas;
    bf16 *scratch;
    size_t scratch_values;

    bool open(gpu &gpu, gpu_arena &memory, size_t scratch_bytes, rq_error *error);
    void close();
    cublasHandle_t handle() const;

    /* Both sides have padded rows. T is float or bf16, and only floats can be added to. */
    template <class T>
    void multiply(gpu &gpu, const matrix &weights, const bf16 *inputs, int count, T *outputs,
                  bool adds);

  private:
    /* With `room` values of the scratch. */
    template <class T>
    void multiply_slices(gpu &gpu, const matrix &weights, const bf16 *inputs, int count, T *outputs,
                         bool adds, size_t room);
};

} // namespace rq
