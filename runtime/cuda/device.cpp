/* Opening a device and its caches. */
#include "runtime/cuda/device.h"

#include <algorithm>
#include <new>

namespace rq {

static bool allocate_buffers(rq_device &device, const rq_gpu_buffers &sizes, rq_error *error) {
    buffer_taker take = {device.memory, error};
    activations &work = device.work;
    take(device.bounds, sizes.bounds);
    for (int i = 0; i < RQ_MAX_ROPES; i++)
        take(device.turns[i], sizes.turns[i], "rope");
    take(device.splits.partials, sizes.partials);
    take(device.splits.arrivals, sizes.arrivals);
    take(device.state, sizes.batch_state);
    take(work.stream, sizes.stream);
    take(work.carried, sizes.carried);
    take(work.looked_up, sizes.looked_up);
    take(work.query_latents, sizes.query_latents);
    take(work.plain_heads, sizes.plain_heads);
    take(work.queries, sizes.queries);
    take(work.keys, sizes.keys);
    take(work.values, sizes.values);
    take(work.normed, sizes.normed);
    take(work.unnormed, sizes.unnormed);
    take(work.inner, sizes.inner);
    take(work.narrow, sizes.narrow);
    take(work.gate, sizes.gate);
    take(work.up, sizes.up);
    take(work.turned, sizes.turned);
    take(work.logits, sizes.logits);
    take(work.choices, sizes.choices);
    take(work.seen, sizes.seen);
    take(work.next, sizes.next);
    take(work.meetings, sizes.meetings);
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
    if (!take.ok)
        return false;
    device.gpu.clear(device.splits.arrivals, sizes.arrivals);
    return succeeded(cudaMallocHost(reinterpret_cast<void **>(&device.pinned), sizeof(exchange)),
                     "pin memory", error);
}

/* A table gives the reference's bits, and spares the kernels the sine of a large angle. */
static bool tabulate_rope(rq_device &device, int index, rq_error *error) {
    const rq_rope &rope = device.architecture->ropes[index];
    const size_t count = device.context * rope.dim;
    if (!count)
        return true;
    rq_scratch table = {};
    if (!rq_scratch_reserve(&table, count * sizeof(float), error))
        return false;
    auto *turns = static_cast<float *>(table.data);
    for (size_t position = 0; position < device.context; position++)
        library->rope_turns(&rope, position, turns + position * rope.dim);
    const bool ok = device.weights.send_floats(device.turns[index], turns, count, error);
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
    if (!device.gemm.open(device.gpu, device.memory, sizes.dequantized, error) ||
        !allocate_buffers(device, sizes, error))
        return false;
    library->gpu_place_caches(device.architecture, device.context, device.cache_places);
    for (int i = 0; i < RQ_MAX_ROPES; i++)
        if (!tabulate_rope(device, i, error))
            return false;
    return true;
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
    device->max_caches = SIZE_MAX;
    if (device->gpu.open(error) && furnish(*device, error))
        return device;
    close_device(device);
    return nullptr;
}

bool follow(rq_device *device, const rq_placement *placement, rq_error *error) {
    const uint64_t spare = placement->budget - placement->device;
    device->max_caches = 1 + spare / rq_max(placement->cache + placement->state, 1);
    device->landing_bytes = placement->landing;
    return !placement->landing || device->memory.allocate(&device->landing, placement->landing,
                                                          "experts from the host", error);
}

rq_cache *open_cache(rq_device *device, rq_error *error) {
    const rq_gpu_buffers sizes = library->gpu_buffers_for(device->architecture, device->context);
    if (device->caches >= device->max_caches) {
        rq_fail(error,
                "too little GPU memory for another sequence: its cache takes %s, and the budget "
                "has room for only %zu; a shorter --context shrinks each",
                library->size_label(sizes.cache + sizes.history + sizes.states).text,
                device->max_caches);
        return nullptr;
    }
    auto *cache = new (std::nothrow) rq_cache{};
    if (!cache) {
        rq_fail_memory(error);
        return nullptr;
    }
    device->caches++;
    buffer_taker take = {cache->memory, error};
    take(cache->heads, sizes.cache, "a sequence's cache, which a shorter context shrinks");
    take(cache->history, sizes.history, "a sequence's recurrent state");
    take(cache->states, sizes.states, "a sequence's recurrent state");
    if (take.ok)
        return cache;
    close_cache(device, cache);
    return nullptr;
}

void close_cache(rq_device *device, rq_cache *cache) {
    if (cache->token.graph)
        cudaGraphExecDestroy(cache->token.graph);
    cache->memory.release();
    delete cache;
    device->caches--;
}

void unload(rq_device *device) {
    device->generation++;
    device->weights.unload();
    std::fill_n(device->bounded, RQ_MAX_LAYERS, nullptr);
}

void close_device(rq_device *device) {
    device->weights.close();
    device->gemm.close();
    device->watched.close();
    device->memory.release();
    cudaFreeHost(device->pinned);
    device->gpu.close();
    delete device;
}

} // namespace rq
