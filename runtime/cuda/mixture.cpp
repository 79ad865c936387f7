/* A mixture of experts. Routes never leave the device, so nothing here waits for it.
 *
 * Experts in host memory are first fetched to a landing on the device. The products are then the
 * same kernels on the same bytes, wherever the experts live. */
#include <algorithm>

#include "runtime/cuda/linear.h"

namespace rq {

/* A stack of `count` experts like those of `stack`, at `place`, which moves past it. */
static rq_matrix lay_out(rq_matrix stack, int count, uint8_t *&place) {
    for (matrix::part &part : stack.parts)
        if (part.data) {
            part.data = place;
            place += size_t(count) * part.rows * part.pitch;
        }
    return stack;
}

static void run_token(rq_device &device, const rq_mixture &weights, const routing &routing) {
    const activations &work = device.work;
    auto *results = static_cast<float *>(work.results);
    auto *shared = static_cast<float *>(work.shared_results);
    if (shared) {
        expand_token(device, "gate_up", weights.norm, weights.shared.gate, weights.shared.up);
        project_token(device, "down", work.inner, {}, matvec_job::store,
                      {{weights.shared.down, shared}});
    }

    const bool on_host = weights.gate->on_host;
    rq_matrix stacks[] = {*weights.gate, *weights.up, *weights.down};
    uint8_t *place = device.landing;
    if (on_host)
        for (rq_matrix &stack : stacks) {
            const rq_matrix landed = lay_out(stack, routing.per_token, place);
            fetch_experts(device.gpu, stack, landed, routing, {0, routing.per_token});
            stack = landed;
        }
    const auto &[gate, up, down] = stacks;
    fan_out experts = {routing.per_token, on_host ? nullptr : routing.routes, 0, on_host};
    expand_token(device, "experts_gate_up", weights.norm, {&gate, nullptr}, {&up, nullptr},
                 experts);
    experts.input_pitch = int(padded(down.cols));
    project_token(device, "experts_down", work.inner, {}, matvec_job::store,
                  {{{&down, nullptr}, results}}, experts);
    add_experts(device.gpu, routing, results, shared, work.shares, 1, down.rows, work.stream);
}

static void project_routes(rq_device &device, const rq_stack &stack, const routing &routing,
                           const bf16 *inputs, int routes_per_input, bf16 *outputs) {
    experts_job job = {stack, {0, routing.experts}, inputs, routes_per_input, outputs};
    if (!stack.on_host)
        return multiply_experts(device.gpu, job, routing, token_count(device));
    const int room = int(device.landing_bytes / stack.bytes());
    uint8_t *place = device.landing;
    job.stack = lay_out(stack, room, place);
    for (int first = 0; first < routing.experts; first += room) {
        job.range = {first, std::min(room, routing.experts - first)};
        fetch_experts(device.gpu, stack, job.stack, routing, job.range);
        multiply_experts(device.gpu, job, routing, token_count(device));
    }
}

static void run_batch(rq_device &device, const rq_mixture &weights, const routing &routing) {
    const activations &work = device.work;
    const int count = token_count(device), routes = count * routing.per_token;
    auto *results = static_cast<bf16 *>(work.results);
    auto *shared = static_cast<bf16 *>(work.shared_results);
    if (device.batch->routes)
        device.gpu.copy(device.batch->routes, routing.routes, routes * sizeof(rq_route));

    project_routes(device, *weights.gate, routing, work.narrow, routing.per_token, work.gate);
    project_routes(device, *weights.up, routing, work.narrow, routing.per_token, work.up);
    activate(device.gpu, activation_of(device), work.gate, work.up, routes, weights.gate->rows,
             inputs_at(device, work.gate));
    if (!show_experts(device, weights))
        return;
    project_routes(device, *weights.down, routing, work.gate, 1, results);

    if (shared) {
        expand_batch(device, weights.shared);
        if (!show_shared_expert(device, weights.shared))
            return;
        project_batch(device, work.gate, weights.shared.down, shared);
    }
    add_experts(device.gpu, routing, results, shared, work.shares, count, weights.down->rows,
                work.stream);
}

void mixture(rq_device *device, const rq_mixture *weights) {
    const rq_mixture_sizes &m = device->architecture->mixture;
    const activations &work = device->work;
    if (!project_stream(
            *device, "router", weights->norm,
            {{weights->router, work.router_logits}, {weights->shared_share, work.shares}}))
        return;
    const routing routing = {int(m.experts),
                             int(m.routes),
                             m.renormalize,
                             work.routes,
                             device->batch ? work.loads : nullptr,
                             work.members};
    route(device->gpu, routing, work.router_logits, token_count(*device));
    (device->batch ? run_batch : run_token)(*device, *weights, routing);
}

} // namespace rq
