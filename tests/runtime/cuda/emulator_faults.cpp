/* emulator_faults MISTAKE: makes one mistake that a GPU punishes, to show that the emulator does.
 */
#include <cstdio>
#include <string_view>

#include "runtime/cuda/kernels/common.cuh"

using namespace rq;

constexpr int threads = 64;

/* Reverses the block's values, unless the mistake prevents it. */
__global__ void reverse_kernel(std::string_view mistake, float *values, const float *on_host) {
    auto *shared = shared_memory<float>();
    const unsigned i = threadIdx.x;
    if (mistake != "early-read")
        await_predecessor();
    shared[i] = load_fresh(mistake == "host-pointer" ? on_host : values + i);
    if (mistake == "divergent-shuffle" && i % 2)
        shuffle_xor(i, 1);
    if (mistake != "no-barrier" && !(mistake == "skipped-barrier" && i >= warp_size))
        __syncthreads();
    if (mistake == "misaligned")
        write_octet(values + 1, {});
    values[i + (mistake == "global-overrun")] =
        shared[threads - 1 - i + (mistake == "shared-overrun")];
}

int main(int, char **argv) {
    const std::string_view mistake = argv[1];
    rq_error error;
    gpu gpu = {};
    gpu_arena memory = {};
    float *values, on_host[threads];
    for (int i = 0; i < threads; i++)
        on_host[i] = float(i);
    rq::library = &rq_this_library;
    bool ok = gpu.open(&error) && memory.allocate(&values, threads, "a test", &error);
    if (ok) {
        gpu.copy(values, on_host, sizeof on_host);
        if (mistake == "allocation-in-capture") {
            cudaStreamBeginCapture(gpu.stream, cudaStreamCaptureModeThreadLocal);
            memory.allocate(&values, threads, "a test", &error);
        }
        launch(gpu, "reverse", reverse_kernel,
               {dim3(1), mistake == "many-threads" ? 2048 : threads,
                mistake == "much-shared" ? 100 << 10 : sizeof on_host, true},
               mistake, values, static_cast<const float *>(on_host));
        gpu.copy(on_host, values, sizeof on_host);
        ok = mistake == "no-wait" || gpu.finish(&error);
    }
    const float *results = mistake == "host-read" ? values : on_host;
    for (int i = 0; ok && i < threads; i++)
        ok = results[i] == float(threads - 1 - i) || rq_fail(&error, "wrong result");
    if (!ok)
        fprintf(stderr, "%s\n", error.message);
    memory.release();
    gpu.close();
    return !ok;
}
