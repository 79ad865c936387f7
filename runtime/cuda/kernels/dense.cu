/* The dense algebra that cuBLAS lacks. */
#include "runtime/cuda/kernels/calibration.h"
#include "runtime/cuda/kernels/common.cuh"

namespace rq {

/* A block for each row of the result. */
static launch_shape row_shape(rq_dense result) {
    return {dim3(unsigned(result.rows)), result.cols < flat_threads ? warp_size : flat_threads};
}

__global__ void gather_dense_kernel(rq_dense result, rq_dense from, const uint32_t *rows,
                                    const uint32_t *cols, int threads) {
    const size_t i = blockIdx.x, row = rows ? rows[i] : i;
    for (size_t j = threadIdx.x; j < result.cols; j += threads) {
        const size_t col = cols ? cols[j] : j;
        result.values[i * result.stride + j] =
            from.values[from.transposed ? col * from.stride + row : row * from.stride + col];
    }
}

void gather_dense(gpu &gpu, rq_dense result, rq_dense from, const uint32_t *rows,
                  const uint32_t *cols) {
    const launch_shape shape = row_shape(result);
    launch(gpu, "gather", gather_dense_kernel, shape, result, from, rows, cols, shape.threads);
}

__global__ void mirror_dense_kernel(rq_dense matrix, int threads) {
    const size_t i = blockIdx.x;
    for (size_t j = i + 1 + threadIdx.x; j < matrix.cols; j += threads)
        matrix.values[i * matrix.stride + j] = matrix.values[j * matrix.stride + i];
}

void mirror_dense(gpu &gpu, rq_dense matrix) {
    const launch_shape shape = row_shape(matrix);
    launch(gpu, "mirror", mirror_dense_kernel, shape, matrix, shape.threads);
}

/* One more than the tile, so that a column lies in all the banks. */
constexpr int tile_pitch = cholesky_tile + 1;

/* A thread for each row, and a step for each column. */
__global__ void factor_tile_kernel(rq_dense matrix) {
    const int size = int(matrix.rows), i = int(threadIdx.x);
    float *tile = shared_memory<float>(), *own = tile + i * tile_pitch;
    for (int row = i; row < size; row++)
        tile[row * tile_pitch + i] = matrix.values[row * matrix.stride + i];
    __syncthreads();
    for (int j = 0; j < size; j++) {
        float *pivot_row = tile + j * tile_pitch;
        const bool takes_part = j <= i && i < size;
        float rest = takes_part ? own[j] : 0;
        for (int k = 0; takes_part && k < j; k++)
            rest -= own[k] * pivot_row[k];
        if (i == j)
            own[j] = rest > 0 ? sqrtf(rest) : NAN;
        __syncthreads();
        if (takes_part && i != j)
            own[j] = rest / pivot_row[j];
        __syncthreads();
    }
    for (int row = i; row < size; row++)
        matrix.values[row * matrix.stride + i] = tile[row * tile_pitch + i];
}

void factor_tile(gpu &gpu, rq_dense matrix) {
    launch(gpu, "cholesky", factor_tile_kernel,
           {dim3(1), cholesky_tile, cholesky_tile * tile_pitch * sizeof(float)}, matrix);
}

} // namespace rq
