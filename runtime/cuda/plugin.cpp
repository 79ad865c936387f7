/* The table of operations, and whether this machine can run it. */
#include "runtime/cuda/algebra.h"
#include "runtime/cuda/device.h"

namespace rq {

template <bool on_host>
static const rq_matrix *load_matrix(rq_device *device, const rq_tensor *tensor, rq_error *error) {
    return device->weights.load(*tensor, on_host, device->observer, error);
}

static const rq_stack *load_stack(rq_device *device, const rq_tensor *tensor, size_t resident,
                                  rq_error *error) {
    return device->weights.load(*tensor, resident == 0, device->observer, error);
}

static const float *load_vector(rq_device *device, const rq_tensor *tensor, rq_error *error) {
    return device->weights.load_vector(*tensor, error);
}

static rq_encoding storage(rq_encoding encoding) {
    return library->gpu_encoding_for(encoding);
}

/* For each way in from the library. The operations are called only inside `run`. */
template <auto function, class... Arguments> static auto scoped(Arguments... arguments) {
    const gpu_scope scope;
    return function(arguments...);
}

static constexpr rq_backend make_backend() {
    rq_backend table = {};
    table.name = RQ_CUDA_NAME;
    table.max_batch = batch_state::max_tokens;
    table.storage = storage;
    table.open = scoped<open_device>;
    table.close = scoped<close_device>;
    table.open_cache = scoped<open_cache>;
    table.close_cache = scoped<close_cache>;
    table.memory.free_memory = scoped<free_memory>;
    table.memory.follow = scoped<follow>;
    table.load_matrix = scoped<load_matrix<false>>;
    table.memory.load_host_table = scoped<load_matrix<true>>;
    table.load_stack = scoped<load_stack>;
    table.load_vector = scoped<load_vector>;
    table.unload = scoped<unload>;
    table.run = scoped<run>;
    table.embed = embed;
    table.project = project;
    table.attend = attend;
    table.feed_forward = feed_forward;
    table.end_layer = end_layer;
    table.delta = delta;
    table.mixture = mixture;
    table.predict = predict;
    table.checks.dequantize = scoped<dequantize_for_host>;
    table.checks.multiply = scoped<multiply_for_host>;
    table.algebra = cublas_algebra;
    return table;
}

static constexpr rq_backend backend = make_backend();

static bool has_usable_gpu(rq_error *error) {
    int driver = 0, count = 0;
    cudaDriverGetVersion(&driver); /* zero without one */
    if (!driver)
        return rq_fail(error, "CUDA needs an NVIDIA driver, and none is installed");
    const cudaError_t status = cudaGetDeviceCount(&count);
    if (status == cudaErrorInsufficientDriver)
        return rq_fail(
            error, "the NVIDIA driver is too old: it runs CUDA %d.%d, and this build needs %d.%d",
            driver / 1000, driver % 1000 / 10, CUDART_VERSION / 1000, CUDART_VERSION % 1000 / 10);
    cudaDeviceProp card;
    if (!succeeded(status, "find a GPU", error) ||
        !succeeded(cudaGetDeviceProperties(&card, 0), "describe the GPU", error))
        return false;
    return card.major >= 8 ||
           rq_fail(error,
                   "the GPU, %s, has compute capability %d.%d, and the CUDA back end needs 8.0",
                   card.name, card.major, card.minor);
}

const rq_backend *find_backend(const rq_library *loader, rq_error *error) {
    library = loader;
    return has_usable_gpu(error) ? &backend : nullptr;
}

} // namespace rq

extern "C" const rq_plugin rq_cuda_plugin = {RQ_VERSION, RQ_PLUGIN_LAYOUT, rq::find_backend};
