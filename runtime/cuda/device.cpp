/* Opening a device, and running a batch on it. */
#include "runtime/cuda/device.h"

#include <algorithm>
#include <cstring>
#include <new>
#include <utility>

namespace rq {

/* Up to this many tokens, reading the packed weights once for each beats dequantizing them. */
constexpr size_t max_single_tokens = 4;

static bool allocate_buffers(rq_device &device, const rq_gpu_buffers &sizes, rq_error *error) {
    bool ok = true;
    const auto take = [&](auto *&buffer, uint64_t bytes, const char *purpose = "activations") {
        using pointer = std::remove_reference_t<decltype(buffer)>;
        if (ok && bytes)
            ok = (buffer =
                      static_cast<pointer>(device.memory.allocate_bytes(bytes, purpose, error)));
    };
    activations &work = device.work;
    take(device.cache, sizes.cache, "the cache, which a shorter context shrinks");
    take(device.bounds, sizes.bounds);
    take(device.seen, sizes.seen);
    take(device.history, sizes.history, "recurrent state");
    take(device.states, sizes.states, "recurrent state");
    take(device.turns, sizes.turns, "rope");
    take(device.splits.partials, sizes.partials);
    take(device.splits.arrivals, sizes.arrivals);
    take(device.exchange, sizes.exchange);
    take(work.stream, sizes.stream);
    take(work.queries, sizes.queries);
    take(work.keys, sizes.keys);
    take(work.values, sizes.values);
    take(work.inner, sizes.inner);
    take(work.narrow, sizes.narrow);
    take(work.gate, sizes.gate);
    take(work.up, sizes.up);
    take(work.turned, sizes.turned);
    take(work.logits, sizes.logits);
    take(work.gates, sizes.gates);
    take(work.rates, sizes.rates);
    take(work.strengths, sizes.strengths);
    take(work.convolved, sizes.convolved);
    take(work.factors, sizes.factors);
    take(work.recalled, sizes.recalled);
    take(work.router_logits, sizes.router_logits);
    take(work.shares, sizes.shares);
    take(work.routes, sizes.routes);
    take(work.loads, sizes.loads);
    take(work.members, sizes.members);
    take(work.results, sizes.results);
    take(work.shared_results, sizes.shared_results);
    if (ok)
        device.gpu.clear(device.splits.arrivals, sizes.arrivals);
    return ok &&
           succeeded(cudaMallocHost(reinterpret_cast<void **>(&device.pinned), sizeof(exchange)),
                     "pin memory", error);
}

/* A table gives the reference's bits, and spares the kernels the sine of a large angle. */
static bool tabulate_rope(rq_device &device, rq_error *error) {
    const size_t size = device.architecture->ropes[0].dim, count = device.context * size;
    rq_scratch table = {};
    if (!rq_scratch_reserve(&table, count * sizeof(float), error))
        return false;
    auto *turns = static_cast<float *>(table.data);
    for (size_t position = 0; position < device.context; position++)
        library->rope_turns(device.architecture->ropes, position, turns + position * size);
    const bool ok = device.weights.send_floats(device.turns, turns, count, error);
    rq_scratch_free(&table);
    return ok;
}

static bool furnish(rq_device &device, rq_error *error) {
    if (!device.architecture) {
        /* It holds at least one row of the widest matrix. */
        const size_t values =
            std::clamp<size_t>(device.gpu.memory / 512, RQ_MAX_COLS, RQ_GPU_MAX_DEQUANTIZED);
        return device.gemm.open(device.gpu, device.memory, values * sizeof(bf16), error);
    }
    const rq_gpu_buffers sizes = library->gpu_buffers_for(device.architecture, device.context);
    return device.gemm.open(device.gpu, device.memory, sizes.dequantized, error) &&
           allocate_buffers(device, sizes, error) && tabulate_rope(device, error);
}

rq_device *open_device(const rq_architecture *architecture, size_t context,
                       const rq_observer *observer, rq_error *error) {
    if (architecture && !library->gpu_accepts(architecture, context, error))
        return nullptr;
    auto *device = new (std::nothrow) rq_device{};
    if (!device) {
        rq_fail_memory(error);
        return nullptr;
    }
    device->observer = observer;
    device->architecture = architecture;
    device->context = context;
    if (device->gpu.open(error) && furnish(*device, error))
        return device;
    close_device(device);
    return nullptr;
}

bool follow(rq_device *device, const rq_placement *placement, rq_error *error) {
    device->landing_bytes = placement->landing;
    return !placement->landing || device->memory.allocate(&device->landing, placement->landing,
                                                          "experts from the host", error);
}

static void forget_graph(rq_device &device) {
    if (device.graph)
        cudaGraphExecDestroy(device.graph);
    device.graph = nullptr;
}

void unload(rq_device *device) {
    forget_graph(*device);
    device->weights.unload();
    device->bounded_layers = 0;
}

void close_device(rq_device *device) {
    forget_graph(*device);
    device->weights.close();
    device->gemm.close();
    device->memory.release();
    cudaFreeHost(device->pinned);
    device->gpu.close();
    delete device;
}

static bool record_token(rq_device &device, rq_pass *pass, const void *model, rq_error *error) {
    if (device.graph && device.recorded_pass == pass && device.recorded_model == model)
        return true;
    forget_graph(device);
    gpu &gpu = device.gpu;
    device.batch = nullptr;
    /* Bounds are found once, so they stay out of the graph. */
    const char *const only = std::exchange(gpu.only, "bounds");
    pass(&device, model);
    gpu.only = only;
    if (!gpu.finish(error) ||
        !succeeded(cudaStreamBeginCapture(gpu.stream, cudaStreamCaptureModeThreadLocal),
                   "record a graph", error))
        return false;
    pass(&device, model);
    cudaGraph_t graph = nullptr;
    gpu.note(cudaStreamEndCapture(gpu.stream, &graph), "record a graph");
    if (gpu.failure.status == RQ_OK)
        gpu.note(cudaGraphInstantiate(&device.graph, graph, 0), "prepare a graph");
    if (graph)
        cudaGraphDestroy(graph);
    device.recorded_pass = pass;
    device.recorded_model = model;
    return gpu.finish(error);
}

/* One token replays the graph, which always ends in logits and a sample. */
static bool run_whole(rq_device &device, const rq_batch &batch, rq_pass *pass, const void *model,
                      rq_error *error) {
    if (batch.count == 1 && !record_token(device, pass, model, error))
        return false;
    gpu &gpu = device.gpu;
    batch_state &state = device.pinned->batch;
    state.position = int(batch.position);
    state.sampling = batch.sampling;
    if (batch.next && batch.sampling.seen)
        gpu.copy(device.seen, batch.sampling.seen,
                 rq_gpu_seen_bytes(device.architecture->candidates));
    state.sampling.seen = batch.next && batch.sampling.seen ? device.seen : nullptr;
    state.draw = batch.draw;
    memcpy(state.tokens, batch.tokens, batch.count * sizeof(int32_t));
    gpu.copy(&device.exchange->batch, &state,
             offsetof(batch_state, tokens) + batch.count * sizeof(int32_t));

    if (batch.count == 1) {
        gpu.note(cudaGraphLaunch(device.graph, gpu.stream), "launch a graph");
        if (batch.logits)
            gpu.copy(batch.logits, device.work.logits,
                     device.architecture->candidates * sizeof(float));
    } else {
        device.batch = &batch;
        pass(&device, model);
    }
    if (batch.next)
        gpu.copy(&device.pinned->next, &device.exchange->next, sizeof(int32_t));
    if (!gpu.finish(error))
        return false;
    if (batch.next)
        *batch.next = device.pinned->next;
    return true;
}

/* Part of a model, from and to a residual stream on the host. */
static bool run_stream(rq_device &device, const rq_batch &batch, rq_pass *pass, const void *model,
                       rq_error *error) {
    const size_t hidden = device.architecture->hidden;
    const size_t row_bytes = hidden * sizeof(float), pitch = padded(int(hidden)) * sizeof(float);
    gpu &gpu = device.gpu;
    device.pinned->batch.position = int(batch.position);
    gpu.copy(&device.exchange->batch.position, &device.pinned->batch.position, sizeof(int));
    gpu.copy_rows(device.work.stream, pitch, batch.stream, row_bytes, row_bytes, batch.count);
    device.batch = &batch;
    pass(&device, model);
    gpu.copy_rows(batch.stream, row_bytes, device.work.stream, pitch, row_bytes, batch.count);
    return gpu.finish(error);
}

bool run(rq_device *device, const rq_batch *batch, rq_pass *pass, const void *model,
         rq_error *error) {
    if (batch->stream)
        return run_stream(*device, *batch, pass, model, error);
    if (batch->count > max_single_tokens)
        return run_whole(*device, *batch, pass, model, error);
    rq_batch token = *batch;
    for (token.count = 1; token.position < batch->position + batch->count; token.position++) {
        if (!run_whole(*device, token, pass, model, error))
            return false;
        token.tokens++;
        if (token.logits)
            token.logits += device->architecture->candidates;
    }
    return true;
}

} // namespace rq
