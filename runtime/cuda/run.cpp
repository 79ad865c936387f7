/* Running a batch: as replays of a recorded token, or by queueing its pass. */
#include <utility>

#include "runtime/cuda/device.h"

namespace rq {

/* Up to this many tokens each replay a graph, where a batch would queue its kernels one by one. */
constexpr size_t max_single_tokens = 4;

static void send_sites(rq_device &device, size_t count) {
    device.gpu.copy(device.state, &device.pinned->batch,
                    offsetof(batch_state, sites) + count * sizeof(token_site));
}

/* Each cache has its own recording, so that kernels take its addresses as constants. */
static bool record_token(rq_device &device, rq_cache &cache, rq_pass *pass, const void *model,
                         rq_error *error) {
    recording &token = cache.token;
    if (token.graph && token.pass == pass && token.model == model &&
        token.generation == device.generation)
        return true;
    if (token.graph)
        cudaGraphExecDestroy(token.graph);
    token = {nullptr, pass, model, device.generation};
    gpu &gpu = device.gpu;
    device.batch = nullptr;
    device.lone = &cache;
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
        gpu.note(cudaGraphInstantiate(&token.graph, graph, 0), "prepare a graph");
    if (graph)
        cudaGraphDestroy(graph);
    return gpu.finish(error);
}

/* The graph always ends in logits and a sample, whether or not they are wanted. */
static bool replay_token(rq_device &device, const rq_batch &batch, size_t index, rq_error *error) {
    const rq_segment &segment = *batch.segments;
    const size_t candidates = device.architecture->candidates;
    const bool samples = segment.next && index + 1 == batch.count;
    gpu &gpu = device.gpu;
    exchange &pinned = *device.pinned;
    pinned.batch.lone = samples ? send_choice(device, segment, 0) : choice{};
    pinned.batch.sites[0] = {batch.tokens[index], int(segment.position + index)};
    send_sites(device, 1);
    gpu.note(cudaGraphLaunch(segment.cache->token.graph, gpu.stream), "launch a graph");
    if (batch.logits)
        gpu.copy(batch.logits + index * candidates, device.work.logits, candidates * sizeof(float));
    if (samples)
        gpu.copy(pinned.next, device.work.next, sizeof(int32_t));
    return gpu.finish(error);
}

static bool run_one_by_one(rq_device &device, const rq_batch &batch, rq_pass *pass,
                           const void *model, rq_error *error) {
    bool ok = record_token(device, *batch.segments->cache, pass, model, error);
    for (size_t i = 0; ok && i < batch.count; i++)
        ok = replay_token(device, batch, i, error);
    return ok;
}

/* A pass that does not embed needs no tokens. */
static void list_sites(const rq_batch &batch, token_site *sites) {
    size_t index = 0;
    for (const rq_segment *segment = batch.segments; index < batch.count; segment++)
        for (size_t t = 0; t < segment->count; t++, index++)
            sites[index] = {batch.tokens ? batch.tokens[index] : 0, int(segment->position + t)};
}

/* A lone token with a stream is not recorded, but it too takes the kernels for packed weights. */
static bool is_lone_stream(const rq_batch &batch) {
    return batch.count == 1 && batch.segment_count == 1 && batch.stream && !batch.logits &&
           !batch.segments->next && !batch.routes && !batch.watch;
}

/* Between the batch's stream and the device's two buffers. */
static void copy_stream(rq_device &device, const rq_batch &batch, bool to_device) {
    const rq_architecture &a = *device.architecture;
    const auto copy = [&](float *theirs, float *ours, size_t cols) {
        const size_t their_pitch = rq_stream_width(&a) * sizeof(float);
        const size_t pitch = padded(int(cols)) * sizeof(float), bytes = cols * sizeof(float);
        if (to_device)
            device.gpu.copy_rows(ours, pitch, theirs, their_pitch, bytes, batch.count);
        else
            device.gpu.copy_rows(theirs, their_pitch, ours, pitch, bytes, batch.count);
    };
    copy(batch.stream, device.work.stream, a.hidden);
    if (a.carried)
        copy(batch.stream + a.hidden, device.work.carried, a.carried);
}

static bool run_together(rq_device &device, const rq_batch &batch, rq_pass *pass, const void *model,
                         rq_error *error) {
    gpu &gpu = device.gpu;
    if (batch.watch && !device.watched.open(device, error))
        return false;
    list_sites(batch, device.pinned->batch.sites);
    send_sites(device, batch.count);
    if (batch.stream)
        copy_stream(device, batch, true);

    /* A chained kernel takes the bounds for constants, and here the one before may write them. */
    const bool chains = std::exchange(gpu.chains_launches, false);
    device.batch = is_lone_stream(batch) ? nullptr : &batch;
    device.lone = batch.segments->cache;
    pass(&device, model);
    gpu.chains_launches = chains;

    if (batch.stream && !device.ended)
        copy_stream(device, batch, false);
    return gpu.finish(error);
}

bool run(rq_device *device, const rq_batch *batch, rq_pass *pass, const void *model,
         rq_error *error) {
    const bool replays = batch->segment_count == 1 && batch->count <= max_single_tokens &&
                         !batch->stream && !batch->watch;
    device->ended = false;
    device->sampled = replays;
    if (!(replays ? run_one_by_one : run_together)(*device, *batch, pass, model, error))
        return false;
    const int32_t *next = device->pinned->next;
    for (size_t s = 0; device->sampled && s < batch->segment_count; s++)
        if (batch->segments[s].next)
            *batch->segments[s].next = *next++;
    return true;
}

} // namespace rq
