/* Sums of outer products, in f32. They stay on the device while they grow: a round trip for each
 * batch would take longer than the host's own product. */
#include "runtime/cuda/device.h"

namespace rq {

float *begin_sums(rq_device *device, size_t count, rq_error *error) {
    float *sums;
    if (!device->weights.memory.allocate(&sums, count, "calibration", error))
        return nullptr;
    device->gpu.clear(sums, count * sizeof(float));
    return sums;
}

void add_products(rq_device *device, float *sums, const float *left, size_t rows,
                  const float *right, size_t cols, size_t count) {
    gpu &gpu = device->gpu;
    auto *scratch = reinterpret_cast<float *>(device->gemm.scratch);
    const size_t room = device->gemm.scratch_values * sizeof(bf16) / sizeof(float);
    const size_t step = rq_min(room / (rows + cols), count);
    if (count && !step)
        return gpu.note(cudaErrorMemoryAllocation, "hold a row of calibration's inputs");
    for (size_t done = 0; done < count; done += step) {
        const size_t taken = rq_min(step, count - done);
        gpu.copy(scratch, left + done * rows, taken * rows * sizeof(float));
        gpu.copy(scratch + step * rows, right + done * cols, taken * cols * sizeof(float));
        device->gemm.add_products(gpu, sums, scratch, int(rows), scratch + step * rows, int(cols),
                                  int(taken));
    }
    gpu.note(cudaStreamSynchronize(gpu.stream), "add up products");
}

bool read_sums(rq_device *device, const float *sums, size_t count, float *values, rq_error *error) {
    device->gpu.copy(values, sums, count * sizeof(float));
    return device->gpu.finish(error);
}

} // namespace rq
