#include <algorithm>
#include <cmath>

#include "runtime/cuda/device.h"

namespace rq {

bool watch_buffers::open(const rq_device &device, rq_error *error) {
    if (inputs)
        return true;
    const rq_gpu_buffers sizes = library->gpu_buffers_for(device.architecture, device.context);
    const uint64_t widest = rq_max(sizes.narrow, sizes.gate) / sizeof(bf16) * sizeof(float);
    const char *const purpose = "showing the inputs of projections";
    buffer_taker take = {host_memory, error};
    take(normed, sizes.stream, purpose);
    take(last, widest, purpose);
    take(gathered, sizes.routes ? widest : 0, purpose);
    take(shares, batch_state::max_tokens * sizeof(float), purpose);
    take(routes, sizes.routes, purpose);
    if (take.ok && memory.allocate(&inputs, widest / sizeof(float), purpose, error))
        return true;
    close();
    return false;
}

void watch_buffers::close() {
    memory.release();
    host_memory.release();
}

/* Waits for the rows and for all that was queued before them. A failure ends the pass. */
static bool fetch_rows(rq_device &device, float *to, const float *from, size_t rows, size_t cols) {
    gpu &gpu = device.gpu;
    const size_t row_bytes = cols * sizeof(float);
    gpu.copy_rows(to, row_bytes, from, padded(int(cols)) * sizeof(float), row_bytes, rows);
    gpu.note(cudaStreamSynchronize(gpu.stream), "run the kernels");
    device.ended |= gpu.failure.status != RQ_OK;
    return !device.ended;
}

static bool show(rq_device &device, const rq_projection &projection) {
    device.ended = device.ended || !device.batch->watch(device.batch->watch_context, &projection);
    return !device.ended;
}

bool show_normed(rq_device &device, rq_projection readers) {
    if (!device.batch->watch)
        return true;
    const watch_buffers &buffers = device.watched;
    readers.inputs = buffers.normed;
    readers.count = device.batch->count;
    readers.stride = device.architecture->hidden;
    fetch_rows(device, buffers.normed, buffers.inputs, readers.count, readers.stride);
    return readers.readers[0] ? show(device, readers) : !device.ended;
}

bool show_last(rq_device &device, const rq_matrix &reader, bool adds_to_stream) {
    if (!device.batch->watch)
        return true;
    const watch_buffers &buffers = device.watched;
    const size_t count = device.batch->count, cols = reader.cols;
    fetch_rows(device, buffers.last, buffers.inputs, count, cols);
    return show(device, {{&reader}, buffers.last, count, cols, adds_to_stream});
}

bool show_latents(rq_device &device, const rq_matrix &reader) {
    if (!device.batch->watch)
        return true;
    const rq_architecture &a = *device.architecture;
    float *keys = device.watched.last;
    fetch_rows(device, keys, device.work.keys, device.batch->count, a.head_dim);
    return show(device, {{&reader}, keys + a.latent.rope_dim, device.batch->count, a.head_dim});
}

/* Takes a row and the share for each of an expert's routes, and returns how many it has. */
static size_t gather_routes(const rq_device &device, size_t expert, const float *rows, size_t cols,
                            size_t routes_per_row) {
    const watch_buffers &buffers = device.watched;
    size_t count = 0;
    for (size_t i = 0; i < device.batch->count * device.architecture->mixture.routes; i++)
        if (buffers.routes[i].expert == expert) {
            std::copy_n(rows + i / routes_per_row * cols, cols, buffers.gathered + count * cols);
            buffers.shares[count++] = buffers.routes[i].weight;
        }
    return count;
}

bool show_experts(rq_device &device, const rq_mixture &weights) {
    if (!device.batch->watch)
        return true;
    const watch_buffers &buffers = device.watched;
    const rq_mixture_sizes &m = device.architecture->mixture;
    const size_t hidden = device.architecture->hidden, routes = device.batch->count * m.routes;
    device.gpu.copy(buffers.routes, device.work.routes, routes * sizeof(rq_route));
    fetch_rows(device, buffers.last, buffers.inputs, routes, m.width);
    for (size_t e = 0; e < m.experts && !device.ended; e++) {
        const size_t count = gather_routes(device, e, buffers.normed, hidden, m.routes);
        if (!count)
            continue;
        show(device, {{weights.gate, weights.up},
                      buffers.gathered,
                      count,
                      hidden,
                      false,
                      e,
                      buffers.shares});
        gather_routes(device, e, buffers.last, m.width, 1);
        show(device, {{weights.down}, buffers.gathered, count, m.width, true, e, buffers.shares});
    }
    return !device.ended;
}

bool show_shared_expert(rq_device &device, const rq_feed_forward &weights) {
    if (!device.batch->watch)
        return true;
    const watch_buffers &buffers = device.watched;
    const size_t count = device.batch->count, hidden = device.architecture->hidden;
    const size_t width = weights.down.weight->cols;
    const float *gates = device.work.shares;
    if ((gates && !fetch_rows(device, buffers.shares, gates, count, 1)) ||
        !fetch_rows(device, buffers.last, buffers.inputs, count, width))
        return false;
    for (size_t t = 0; t < count; t++)
        buffers.shares[t] = gates ? 1 / (1 + expf(-buffers.shares[t])) : 1;
    show(device, {{weights.gate.weight, weights.up.weight},
                  buffers.normed,
                  count,
                  hidden,
                  false,
                  0,
                  buffers.shares});
    return show(device,
                {{weights.down.weight}, buffers.last, count, width, true, 0, buffers.shares});
}

} // namespace rq
