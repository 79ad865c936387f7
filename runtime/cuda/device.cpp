/* Opening a device, and running a batch on it. */
#include "runtime/cuda/device.h"

#include <cstring>
#include <new>

extern "C" {
#include "runtime/rope.h"
}

namespace rq {

/* Up to this many tokens, reading the packed weights once for each beats dequantizing them. */
constexpr size_t max_single_tokens = 4;

/* A batch's logits go to the host this many rows at a time. */
constexpr size_t max_logit_rows = 128;

static bool within_limits(const rq_architecture &a, size_t context, rq_error *error) {
    const struct {
        const char *name;
        size_t value, limit;
    } sizes[] = {{"hidden_size", a.hidden, max_staged_cols},
                 {"head_dim", a.head_dim, max_head_dim},
                 {"context", context, max_context},
                 {"vocab_size", a.candidates, max_vocabulary}};
    for (const auto &size : sizes)
        if (size.value > size.limit)
            return rq_fail(error, "the CUDA back end takes a %s of at most %zu, and this is %zu",
                           size.name, size.limit, size.value);
    return true;
}

static bool allocate_activations(rq_device &device, rq_error *error) {
    const rq_architecture &a = *device.architecture;
    const size_t rows = rq_min(device.context, batch_state::max_tokens);
    const size_t hidden = padded(int(a.hidden)), intermediate = padded(int(a.intermediate));
    const size_t queries = padded(int(a.heads * a.head_dim));
    const size_t keys = padded(int(a.kv_heads * a.head_dim));
    const auto allocate = [&](auto **items, size_t count) {
        return device.memory.allocate(items, count, "activations", error);
    };
    activations &work = device.work;
    work.logit_rows = int(rq_min(rows, max_logit_rows));
    return allocate(&work.stream, rows * hidden) && allocate(&work.queries, rows * queries) &&
           allocate(&work.keys, rows * keys) && allocate(&work.values, rows * keys) &&
           allocate(&work.inner, rq_max(queries, intermediate)) &&
           allocate(&work.narrow, rows * rq_max(hidden, queries)) &&
           allocate(&work.gate, rows * intermediate) && allocate(&work.up, rows * intermediate) &&
           allocate(&work.turned, rows * a.heads * head_width(int(a.head_dim))) &&
           allocate(&work.logits, work.logit_rows * padded(int(a.candidates))) &&
           allocate(&device.exchange, 1) &&
           succeeded(cudaMallocHost(reinterpret_cast<void **>(&device.pinned), sizeof(exchange)),
                     "pin memory", error);
}

static bool allocate_cache(rq_device &device, rq_error *error) {
    const rq_architecture &a = *device.architecture;
    const size_t position_values =
        a.attention_layers * 2 * a.kv_heads * head_width(int(a.head_dim));
    split_scratch &splits = device.splits;
    const size_t partials =
        split_partials_bytes(device.gpu, int(a.heads), int(a.kv_heads), int(a.head_dim));
    return device.memory.allocate(&device.cache, position_values * device.context,
                                  "the cache, which a shorter context shrinks", error) &&
           (splits.partials = device.memory.allocate_bytes(partials, "attention", error)) &&
           device.memory.allocate(&splits.arrivals, a.kv_heads, "attention", error) &&
           succeeded(cudaMemsetAsync(splits.arrivals, 0, a.kv_heads * sizeof(unsigned),
                                     device.gpu.stream),
                     "clear memory", error);
}

/* A table gives the reference's bits, and spares the kernels the sine of a large angle. */
static bool tabulate_rope(rq_device &device, rq_error *error) {
    const size_t head_dim = device.architecture->head_dim, count = device.context * head_dim;
    rq_scratch table = {};
    if (!rq_scratch_reserve(&table, count * sizeof(float), error))
        return false;
    auto *turns = static_cast<float *>(table.data);
    for (size_t position = 0; position < device.context; position++)
        rq_rope_turns(device.architecture, position, turns + position * head_dim);
    device.turns = device.weights.load_floats(device.memory, turns, count, "rope", error);
    free(table.data);
    return device.turns;
}

rq_device *open_device(const rq_architecture *architecture, size_t context,
                       const rq_observer *observer, rq_error *error) {
    if (architecture && !within_limits(*architecture, context, error))
        return nullptr;
    auto *device = new (std::nothrow) rq_device{};
    if (!device) {
        rq_fail_memory(error);
        return nullptr;
    }
    device->observer = observer;
    device->architecture = architecture;
    device->context = context;
    if (device->gpu.open(error) && device->gemm.open(device->gpu, device->memory, error) &&
        (!architecture || (allocate_cache(*device, error) && allocate_activations(*device, error) &&
                           tabulate_rope(*device, error))))
        return device;
    close_device(device);
    return nullptr;
}

static void forget_graph(rq_device &device) {
    if (device.graph)
        cudaGraphExecDestroy(device.graph);
    device.graph = nullptr;
}

void unload(rq_device *device) {
    forget_graph(*device);
    device->weights.unload();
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
    if (!succeeded(cudaStreamBeginCapture(gpu.stream, cudaStreamCaptureModeThreadLocal),
                   "record a graph", error))
        return false;
    device.batch = nullptr;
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
