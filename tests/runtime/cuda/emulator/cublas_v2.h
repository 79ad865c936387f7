/* The part of cuBLAS that the back end uses. OpenBLAS, which takes the same arguments, does the
 * arithmetic. */
#pragma once

#include <cblas.h>
#include <vector>

#include "cuda_runtime.h"

enum cublasStatus_t { CUBLAS_STATUS_SUCCESS, CUBLAS_STATUS_INVALID_VALUE };
enum cublasOperation_t { CUBLAS_OP_N = CblasNoTrans, CUBLAS_OP_T = CblasTrans };
enum cublasFillMode_t { CUBLAS_FILL_MODE_UPPER = CblasUpper };
enum cublasSideMode_t { CUBLAS_SIDE_LEFT = CblasLeft, CUBLAS_SIDE_RIGHT = CblasRight };
enum cublasDiagType_t { CUBLAS_DIAG_NON_UNIT = CblasNonUnit };
enum cublasMath_t { CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION };
enum cublasComputeType_t { CUBLAS_COMPUTE_32F };
enum cublasGemmAlgo_t { CUBLAS_GEMM_DEFAULT };
enum cudaDataType { CUDA_R_16BF = 2, CUDA_R_32F = 4 }; /* their sizes */

using cublasHandle_t = cudaStream_t *;

inline const char *cublasGetStatusString(cublasStatus_t) {
    return "the emulator refuses";
}

inline cublasStatus_t cublasCreate(cublasHandle_t *handle) {
    *handle = new cudaStream_t();
    return CUBLAS_STATUS_SUCCESS;
}

inline cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
    *handle = stream;
    return CUBLAS_STATUS_SUCCESS;
}

inline cublasStatus_t cublasSetMathMode(cublasHandle_t, cublasMath_t) {
    return CUBLAS_STATUS_SUCCESS;
}

namespace emulator {

struct column_major {
    void *data;
    cudaDataType type;
    size_t rows, cols, pitch;

    float *floats() const {
        check_device_range(data, ((cols - 1) * pitch + rows) * sizeof(float));
        return static_cast<float *>(data);
    }

    std::vector<float> read() const {
        std::vector<float> values((cols - 1) * pitch + rows);
        check_device_range(data, values.size() * type);
        for (size_t i = 0; i < values.size(); i++)
            values[i] = type == CUDA_R_32F ? static_cast<float *>(data)[i]
                                           : rq_bf16_to_float(static_cast<uint16_t *>(data)[i]);
        return values;
    }

    void write(const std::vector<float> &values) const {
        for (size_t col = 0; col < cols; col++)
            for (size_t i = col * pitch; i < col * pitch + rows; i++)
                if (type == CUDA_R_32F)
                    static_cast<float *>(data)[i] = values[i];
                else
                    static_cast<uint16_t *>(data)[i] = rq_float_to_bf16(values[i]);
    }
};

inline column_major operand(const void *data, cudaDataType type, cublasOperation_t op, int rows,
                            int cols, int pitch) {
    if (op == CUBLAS_OP_T)
        std::swap(rows, cols);
    return {const_cast<void *>(data), type, size_t(rows), size_t(cols), size_t(pitch)};
}

} // namespace emulator

inline cublasStatus_t cublasGemmEx(cublasHandle_t handle, cublasOperation_t op_a,
                                   cublasOperation_t op_b, int m, int n, int k, const void *alpha,
                                   const void *a_data, cudaDataType a_type, int lda,
                                   const void *b_data, cudaDataType b_type, int ldb,
                                   const void *beta, void *c_data, cudaDataType c_type, int ldc,
                                   cublasComputeType_t, cublasGemmAlgo_t) {
    const auto a = emulator::operand(a_data, a_type, op_a, m, k, lda);
    const auto b = emulator::operand(b_data, b_type, op_b, k, n, ldb);
    const auto c = emulator::operand(c_data, c_type, CUBLAS_OP_N, m, n, ldc);
    if (a.pitch < a.rows || b.pitch < b.rows || c.pitch < c.rows || a_type != b_type)
        return CUBLAS_STATUS_INVALID_VALUE;
    const float gain = *static_cast<const float *>(alpha), kept = *static_cast<const float *>(beta);
    emulator::enqueue(*handle, [=] {
        std::vector<float> sums = c.read();
        cblas_sgemm(CblasColMajor, CBLAS_TRANSPOSE(op_a), CBLAS_TRANSPOSE(op_b), m, n, k, gain,
                    a.read().data(), lda, b.read().data(), ldb, kept, sums.data(), ldc);
        c.write(sums);
    });
    return CUBLAS_STATUS_SUCCESS;
}

inline cublasStatus_t cublasSsyrk(cublasHandle_t handle, cublasFillMode_t fill,
                                  cublasOperation_t op, int n, int k, const float *alpha,
                                  const float *a_data, int lda, const float *beta, float *c_data,
                                  int ldc) {
    const auto a = emulator::operand(a_data, CUDA_R_32F, op, n, k, lda);
    const auto c = emulator::operand(c_data, CUDA_R_32F, CUBLAS_OP_N, n, n, ldc);
    if (a.pitch < a.rows || c.pitch < c.rows)
        return CUBLAS_STATUS_INVALID_VALUE;
    emulator::enqueue(*handle, [=, gain = *alpha, kept = *beta] {
        cblas_ssyrk(CblasColMajor, CBLAS_UPLO(fill), CBLAS_TRANSPOSE(op), n, k, gain, a.floats(),
                    lda, kept, c.floats(), ldc);
    });
    return CUBLAS_STATUS_SUCCESS;
}

inline cublasStatus_t cublasStrsm(cublasHandle_t handle, cublasSideMode_t side,
                                  cublasFillMode_t fill, cublasOperation_t op,
                                  cublasDiagType_t diagonal, int m, int n, const float *alpha,
                                  const float *a_data, int lda, float *b_data, int ldb) {
    const int size = side == CUBLAS_SIDE_LEFT ? m : n;
    const auto a = emulator::operand(a_data, CUDA_R_32F, op, size, size, lda);
    const auto b = emulator::operand(b_data, CUDA_R_32F, CUBLAS_OP_N, m, n, ldb);
    if (a.pitch < a.rows || b.pitch < b.rows)
        return CUBLAS_STATUS_INVALID_VALUE;
    emulator::enqueue(*handle, [=, gain = *alpha] {
        cblas_strsm(CblasColMajor, CBLAS_SIDE(side), CBLAS_UPLO(fill), CBLAS_TRANSPOSE(op),
                    CBLAS_DIAG(diagonal), m, n, gain, a.floats(), lda, b.floats(), ldb);
    });
    return CUBLAS_STATUS_SUCCESS;
}
