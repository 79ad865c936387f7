/* The kernels of the forward pass, on floats in host memory. */
#include "runtime/cuda/device.h"

namespace rq {

bool dequantize_for_host(rq_device *device, const rq_matrix *weights, size_t first_row, size_t rows,
                         float *values, rq_error *error) {
    gpu &gpu = device->gpu;
    const size_t pitch = padded(weights->cols), row_bytes = weights->cols * sizeof(float);
    const size_t step = rq_min(rows, device->gemm.scratch_values / pitch);
    gpu_arena memory = {};
    float *slice;
    if (rows && !memory.allocate(&slice, step * pitch, "a check", error))
        return false;
    for (size_t done = 0; done < rows; done += step) {
        const size_t count = rq_min(step, rows - done);
        decode_rows(gpu, "dequantize", *weights, int(first_row + done), int(count), slice);
        gpu.copy_rows(values + done * weights->cols, row_bytes, slice, pitch * sizeof(float),
                      row_bytes, count);
    }
    const bool ok = gpu.finish(error);
    memory.release();
    return ok;
}

bool multiply_for_host(rq_device *device, const rq_matrix *weights, const float *inputs,
                       size_t count, float *outputs, rq_error *error) {
    gpu &gpu = device->gpu;
    const size_t in_pitch = padded(weights->cols), in_bytes = weights->cols * sizeof(float);
    const size_t out_pitch = padded(weights->rows), out_bytes = weights->rows * sizeof(float);
    gpu_arena memory = {};
    float *in, *out;
    bf16 *narrow;
    bool ok = memory.allocate(&in, count * in_pitch, "a check", error) &&
              memory.allocate(&narrow, count * in_pitch, "a check", error) &&
              memory.allocate(&out, count * out_pitch, "a check", error);
    if (ok) {
        gpu.copy_rows(in, in_pitch * sizeof(float), inputs, in_bytes, in_bytes, count);
        if (count == 1) {
            matvec(gpu, "matvec",
                   {in, nullptr, 0, matvec_job::store, 1, {{*weights, nullptr, out}}});
        } else {
            normalize(gpu, in, {}, 0, int(count), weights->cols, {nullptr, narrow});
            device->gemm.multiply(gpu, *weights, narrow, int(count), out, false);
        }
        gpu.copy_rows(outputs, out_bytes, out, out_pitch * sizeof(float), out_bytes, count);
        ok = gpu.finish(error);
    }
    memory.release();
    return ok;
}

} // namespace rq
