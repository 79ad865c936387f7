#include "runtime/cuda/gpu.h"

#include <cstdlib>
#include <cstring>

namespace rq {

const rq_library *library;

bool succeeded(cudaError_t status, const char *action, rq_error *error) {
    return status == cudaSuccess || rq_fail(error, "CUDA cannot %s: %s (%s)", action,
                                            cudaGetErrorString(status), cudaGetErrorName(status));
}

/* A failure here recurs in the next call, which reports it. */
gpu_scope::gpu_scope() {
    cudaThreadExchangeStreamCaptureMode(&their_mode);
    if (cudaGetDevice(&their_gpu) == cudaSuccess && their_gpu)
        cudaSetDevice(0);
}

gpu_scope::~gpu_scope() {
    if (their_gpu)
        cudaSetDevice(their_gpu);
    cudaThreadExchangeStreamCaptureMode(&their_mode);
}

static bool read_switch(const char *name, bool *on, rq_error *error) {
    const char *value = getenv(name);
    *on = !value || !*value || strcmp(value, "on") == 0;
    return *on || strcmp(value, "off") == 0 ||
           rq_fail_usage(error, "%s is '%s', and must be on or off", name, value);
}

bool gpu::open(rq_error *error) {
    cudaDeviceProp card;
    if (!read_switch("REQUANT_CUDA_CHAINING", &chains_launches, error) ||
        !read_switch("REQUANT_CUDA_PREFETCHING", &prefetches, error) ||
        !read_switch("REQUANT_CUDA_TENSOR_ATTENTION", &attends_by_tiles, error) ||
        !read_switch("REQUANT_CUDA_SLICED_SAMPLING", &samples_by_slices, error) ||
        !read_switch("REQUANT_CUDA_WHOLE_ROUNDS", &takes_whole_rounds, error) ||
        !read_switch("REQUANT_CUDA_SMALL_BATCHES", &fuses_small_batches, error) ||
        !succeeded(cudaGetDeviceProperties(&card, 0), "describe the GPU", error))
        return false;
    processors = card.multiProcessorCount;
    memory = card.totalGlobalMem;
    return succeeded(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking), "open the GPU",
                     error);
}

void gpu::close() {
    if (stream)
        cudaStreamDestroy(stream);
}

bool gpu::wants(const char *name) const {
    return failure.status == RQ_OK && (!only || strcmp(only, name) == 0);
}

bool gpu::has_room(size_t values, size_t room) {
    return values <= room ||
           rq_fail(&failure, "a trellis is too wide for the CUDA back end's scratch");
}

void gpu::note(cudaError_t status, const char *action) {
    if (failure.status == RQ_OK)
        succeeded(status, action, &failure);
}

void gpu::copy_rows(void *to, size_t to_pitch, const void *from, size_t from_pitch,
                    size_t row_bytes, size_t rows) {
    note(cudaMemcpy2DAsync(to, to_pitch, from, from_pitch, row_bytes, rows, cudaMemcpyDefault,
                           stream),
         "copy memory");
}

void gpu::copy(void *to, const void *from, size_t bytes) {
    note(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream), "copy memory");
}

void gpu::clear(void *to, size_t bytes) {
    note(cudaMemsetAsync(to, 0, bytes, stream), "clear memory");
}

bool gpu::finish(rq_error *error) {
    note(cudaStreamSynchronize(stream), "run the kernels");
    if (failure.status == RQ_OK)
        return true;
    *error = failure;
    failure.status = RQ_OK;
    return false;
}

struct allocation {
    allocation *older;
    void *memory;
};

bool free_memory(uint64_t *bytes, rq_error *error) {
    size_t total;
    return succeeded(cudaMemGetInfo(bytes, &total), "measure the GPU's memory", error);
}

static void fail_room(size_t needed, bool on_host, const char *purpose, rq_error *error) {
    uint64_t available;
    if (on_host)
        rq_fail(error, "CUDA cannot pin %s of host memory for %s", library->size_label(needed).text,
                purpose);
    else if (free_memory(&available, error))
        rq_fail(error, "too little GPU memory for %s: %s (%zu bytes) needed, %s (%zu bytes) free",
                purpose, library->size_label(needed).text, needed,
                library->size_label(available).text, size_t{available});
}

static void free_allocation(void *memory, bool on_host) {
    on_host ? cudaFreeHost(memory) : cudaFree(memory);
}

void *gpu_arena::allocate_bytes(size_t bytes, const char *purpose, rq_error *error) {
    void *memory;
    const cudaError_t status =
        on_host ? cudaMallocHost(&memory, bytes) : cudaMalloc(&memory, bytes);
    if (status == cudaErrorMemoryAllocation) {
        cudaGetLastError(); /* or cuBLAS would take it for its own */
        fail_room(bytes, on_host, purpose, error);
        return nullptr;
    }
    if (!succeeded(status, "allocate memory", error))
        return nullptr;

    auto *record = static_cast<allocation *>(malloc(sizeof(allocation)));
    if (!record) {
        free_allocation(memory, on_host);
        rq_fail_memory(error);
        return nullptr;
    }
    record->memory = memory;
    record->older = __atomic_exchange_n(&newest, record, __ATOMIC_RELAXED);
    return memory;
}

void gpu_arena::release() {
    while (allocation *record = newest) {
        newest = record->older;
        free_allocation(record->memory, on_host);
        free(record);
    }
}

} // namespace rq
