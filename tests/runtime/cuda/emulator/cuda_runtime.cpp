#include "cuda_runtime.h"

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <vector>

extern "C" {
#include "base/arith.h"
}

struct emulated_graph {
    std::vector<std::function<void()>> work;
};

struct emulated_stream : emulated_graph {};

namespace emulator {

/* Out of reach except while a stream's work runs, so that the host faults if it looks. */
char *const device_memory = static_cast<char *>(
    mmap(nullptr, address_space, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));

namespace {

using ranges = std::map<const char *, size_t>;

constexpr size_t red_zone = 256, huge_page = 2 << 20;
constexpr int default_shared_limit = 48 << 10, shared_limit = 99 << 10; /* sm_86's, the least */

std::recursive_mutex lock;
ranges allocations, pinned;
size_t allocated;
std::map<any_kernel, int> raised_shared_limits;
int global_captures;

thread_local int current_gpu;
thread_local cudaStreamCaptureMode thread_mode, capture_mode;
thread_local cudaStream_t capturing;
thread_local emulated_graph *captured;

size_t memory_touched;

struct memory_access {
    memory_access() {
        mprotect(device_memory, memory_touched, PROT_READ | PROT_WRITE);
    }
    ~memory_access() {
        mprotect(device_memory, memory_touched, PROT_NONE);
    }
};

/* For calls that do their work at once, and so would break a capture. */
struct immediate_call {
    std::lock_guard<std::recursive_mutex> guard{lock};
    immediate_call() {
        if (capturing)
            fault("a call that cannot be recorded is made during a capture");
        if (global_captures && thread_mode == cudaStreamCaptureModeGlobal)
            fault("a call spoils another thread's capture");
        if (current_gpu)
            fault("a call goes to the GPU that the host program chose for itself");
    }
};

long setting(const char *name, long standard) {
    const char *text = getenv(name);
    return text ? strtol(text, nullptr, 10) : standard;
}

size_t total_memory() {
    return setting("EMULATED_MEMORY", 512 << 20);
}

/* Above 1 MiB, the driver hands out whole pages. */
size_t footprint(size_t bytes) {
    return rq_round_up(bytes, bytes > 1 << 20 ? 2 << 20 : 512);
}

struct high_water {
    size_t bytes;
    ~high_water() {
        if (setting("EMULATED_PEAK", 0))
            fprintf(stderr, "CUDA emulator: a peak of %zu bytes\n", bytes);
    }
} peak;

bool covers(const ranges &all, const void *data, size_t bytes) {
    const auto *start = static_cast<const char *>(data);
    auto range = all.upper_bound(start);
    return range != all.begin() && (--range, start + bytes <= range->first + range->second);
}

} // namespace

bool is_pinned(const void *data, size_t bytes) {
    return covers(pinned, data, bytes);
}

void check_device_range(const void *data, size_t bytes) {
    const std::lock_guard guard(lock);
    if (!covers(allocations, data, bytes))
        fault("a range lies outside every allocation on the device");
}

void check_prefetch(const void *data, int bytes) {
    if (bytes <= 0 || bytes % 16 || uintptr_t(data) % 16)
        fault("a prefetch is not in whole 16-byte units");
    check_device_range(data, bytes);
}

void enqueue(cudaStream_t stream, std::function<void()> work) {
    const std::lock_guard guard(lock);
    if (!stream)
        fault("work goes to the default stream, which the others do not wait for");
    (stream == capturing ? captured : stream)->work.push_back(std::move(work));
}

int ptx_version() {
    return int(setting("EMULATED_PTX", setting("EMULATED_CAPABILITY", 90)));
}

cudaError_t set_attribute(any_kernel kernel, cudaFuncAttribute attribute, int value) {
    const bool is_limit = attribute == cudaFuncAttributeMaxDynamicSharedMemorySize;
    if (value > (is_limit ? shared_limit : 100))
        return cudaErrorInvalidValue;
    if (is_limit)
        raised_shared_limits[kernel] = value;
    return cudaSuccess;
}

cudaError_t launch(const cudaLaunchConfig_t &config, any_kernel kernel,
                   std::function<void()> body) {
    const dim3 blocks = config.gridDim;
    const unsigned threads = config.blockDim.x;
    if (!blocks.x || !blocks.y || !blocks.z || blocks.x > INT32_MAX || blocks.y > 65535 ||
        blocks.z > 65535 || !threads || threads > setting("EMULATED_MAX_THREADS", 1024))
        return cudaErrorInvalidConfiguration;
    if (config.dynamicSmemBytes >
        size_t(raised_shared_limits.try_emplace(kernel, default_shared_limit).first->second))
        return cudaErrorInvalidValue;
    if (config.numAttrs && ptx_version() < 90)
        fault("a kernel is chained, though it was compiled without the wait");
    const grid launched = {blocks, threads, config.dynamicSmemBytes, config.numAttrs > 0, body};
    enqueue(config.stream, [launched] { run_grid(launched); });
    return cudaSuccess;
}

} // namespace emulator

using namespace emulator;

const char *cudaGetErrorName(cudaError_t status) {
    static const char *const names[] = {
        "cudaSuccess", "cudaErrorInvalidValue", "cudaErrorMemoryAllocation",
        "cudaErrorInvalidConfiguration", "cudaErrorInsufficientDriver"};
    return names[status];
}

const char *cudaGetErrorString(cudaError_t) {
    return "the emulator refuses";
}

cudaError_t cudaGetLastError() {
    return cudaSuccess;
}

cudaError_t cudaDriverGetVersion(int *version) {
    *version = int(setting("EMULATED_DRIVER", CUDART_VERSION));
    return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int *count) {
    *count = setting("EMULATED_DRIVER", CUDART_VERSION) >= CUDART_VERSION ? 2 : 0;
    return *count ? cudaSuccess : cudaErrorInsufficientDriver;
}

cudaError_t cudaGetDevice(int *device) {
    *device = current_gpu;
    return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
    current_gpu = device;
    return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp *card, int) {
    const int capability = int(setting("EMULATED_CAPABILITY", 90));
    *card = {"emulated GPU",
             total_memory(),
             capability / 10,
             capability % 10,
             int(setting("EMULATED_PROCESSORS", 3)),
             1 << 16};
    return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr, int) {
    *value = 0;
    return cudaSuccess;
}

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
    const immediate_call call;
    *total = total_memory();
    *available = *total - allocated;
    return cudaSuccess;
}

/* Takes the first gap. Fresh memory is all NaNs, and AddressSanitizer guards what lies around it.
 */
cudaError_t cudaMalloc(void **result, size_t bytes) {
    const immediate_call call;
    if (footprint(bytes) > total_memory() - allocated)
        return cudaErrorMemoryAllocation;
    size_t offset = red_zone;
    for (const auto &[start, size] : allocations) {
        if (device_memory + offset + bytes + red_zone <= start)
            break;
        offset = rq_round_up(start - device_memory + size, red_zone) + red_zone;
    }
    /* In huge pages, whose protection is quick to change. */
    memory_touched = rq_max(memory_touched, rq_round_up(offset + bytes + red_zone, huge_page));
    madvise(device_memory, memory_touched, MADV_HUGEPAGE);
    const memory_access access;
    char *start = device_memory + offset;
    ASAN_UNPOISON_MEMORY_REGION(start - red_zone, bytes + 2 * red_zone);
    memset(start - red_zone, 0xFF, bytes + 2 * red_zone);
    ASAN_POISON_MEMORY_REGION(start - red_zone, red_zone);
    ASAN_POISON_MEMORY_REGION(start + bytes, red_zone);
    allocations[start] = bytes;
    allocated += footprint(bytes);
    peak.bytes = rq_max(peak.bytes, allocated);
    *result = start;
    return cudaSuccess;
}

cudaError_t cudaFree(void *start) {
    const immediate_call call;
    const auto freed = allocations.extract(static_cast<char *>(start));
    if (!freed)
        fault("memory that is not allocated is freed");
    ASAN_POISON_MEMORY_REGION(start, freed.mapped());
    allocated -= footprint(freed.mapped());
    return cudaSuccess;
}

cudaError_t cudaMallocHost(void **result, size_t bytes) {
    const immediate_call call;
    pinned[static_cast<char *>(*result = malloc(bytes))] = bytes;
    return cudaSuccess;
}

cudaError_t cudaFreeHost(void *start) {
    const immediate_call call;
    pinned.erase(static_cast<char *>(start));
    free(start);
    return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t bytes, cudaStream_t stream) {
    check_device_range(to, bytes);
    enqueue(stream, [=] { memset(to, value, bytes); });
    return cudaSuccess;
}

cudaError_t cudaMemcpy2DAsync(void *to, size_t to_pitch, const void *from, size_t from_pitch,
                              size_t width, size_t height, cudaMemcpyKind kind,
                              cudaStream_t stream) {
    const std::lock_guard guard(lock);
    if (width > to_pitch || width > from_pitch ||
        (kind == cudaMemcpyHostToDevice && (is_device_pointer(from) || !is_device_pointer(to))))
        return cudaErrorInvalidValue;
    const auto check = [&](const void *side, size_t pitch) {
        const size_t bytes = (height - 1) * pitch + width;
        if (is_device_pointer(side))
            check_device_range(side, bytes);
        else if (capturing && !covers(pinned, side, bytes))
            fault("a graph copies host memory that is not pinned");
    };
    check(to, to_pitch);
    check(from, from_pitch);
    enqueue(stream, [=] {
        for (size_t row = 0; row < height; row++)
            memcpy(static_cast<char *>(to) + row * to_pitch,
                   static_cast<const char *>(from) + row * from_pitch, width);
    });
    return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
    return cudaMemcpy2DAsync(to, bytes, from, bytes, bytes, 1, kind, stream);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned) {
    *stream = new emulated_stream;
    return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    const immediate_call call;
    const memory_access access;
    for (const auto &work : stream->work)
        work();
    stream->work.clear();
    return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
    delete stream;
    return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode *mode) {
    std::swap(*mode, thread_mode);
    return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode mode) {
    const immediate_call call;
    capture_mode = mode;
    global_captures += mode == cudaStreamCaptureModeGlobal;
    capturing = stream;
    captured = new emulated_graph;
    return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    if (stream != capturing)
        return cudaErrorInvalidValue;
    const std::lock_guard guard(lock);
    global_captures -= capture_mode == cudaStreamCaptureModeGlobal;
    capturing = nullptr;
    *graph = captured;
    return cudaSuccess;
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t *ready, cudaGraph_t graph, unsigned long long) {
    *ready = new emulated_graph(*graph);
    return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t ready, cudaStream_t stream) {
    for (const auto &work : ready->work)
        enqueue(stream, work);
    return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
    delete graph;
    return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t ready) {
    return cudaGraphDestroy(ready);
}

cudaError_t cudaEventCreate(cudaEvent_t *event) {
    *event = new double(NAN);
    return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    enqueue(stream, [=] {
        const auto now = std::chrono::steady_clock::now().time_since_epoch();
        *event = std::chrono::duration<double>(now).count();
    });
    return cudaSuccess;
}

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
    *milliseconds = float((*end - *start) * 1e3);
    return *milliseconds >= 0 ? cudaSuccess : cudaErrorInvalidValue;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
    delete event;
    return cudaSuccess;
}
