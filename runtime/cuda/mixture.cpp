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

template <class T> static void add_results(rq_device &device, const routing &routing) {
    const activations &work = device.work;
    const expert_terms<T> terms = {static_cast<T *>(work.results),
                                   static_cast<T *>(work.shared_results), work.shares, work.stream};
    add_experts(device.gpu, routing, terms, token_count(device), int(device.architecture->hidden),
                work.stream);
}

/* rq_join_branches. The dense block's results are floats, in a batch too. */
template <class T>
static void join_branches(rq_device &device, const rq_mixture &weights, const routing &routing) {
    const activations &work = device.work;
    const int count = token_count(device), hidden = int(device.architecture->hidden);
    const float epsilon = device.architecture->norm_epsilon;
    gpu &gpu = device.gpu;
    float *sums = work.unnormed;
    add_experts<T>(gpu, routing, {static_cast<T *>(work.results)}, count, hidden, sums);
    normalize(gpu, sums, weights.routed_norm, epsilon, count, hidden, {sums, nullptr});
    add_normed(gpu, static_cast<float *>(work.shared_results), weights.shared.post_norm, epsilon,
               count, hidden, sums);
    add_normed(gpu, sums, weights.post_norm, epsilon, count, hidden, work.stream);
}

static void run_token(rq_device &device, const rq_mixture &weights, const routing &routing) {
    const activations &work = device.work;
    const bool beside_dense = device.architecture->mixture.beside_dense;
    auto *results = static_cast<float *>(work.results);
    auto *shared = static_cast<float *>(work.shared_results);
    if (shared) {
        expand_token(device, "gate_up", beside_dense ? weights.shared.norm : weights.norm,
                     weights.shared.gate, weights.shared.up);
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
    fan_out experts = {routing.per_token, routing.routes, 0, on_host};
    expand_token(device, "experts_gate_up", weights.norm, {&gate, weights.gate_bias},
                 {&up, weights.up_bias}, experts);
    experts.input_pitch = int(padded(down.cols));
    project_token(device, "experts_down", work.inner, {}, matvec_job::store,
                  {{{&down, weights.down_bias}, results}}, experts);
    if (beside_dense)
        join_branches<float>(device, weights, routing);
    else
        add_results<float>(device, routing);
}

static void multiply_range(rq_device &device, experts_job job, const routing &routing,
                           bf16 *spare) {
    if (job.stack.trellis) {
        rotate_routes(device.gpu, job, routing, token_count(device), spare);
        job.inputs = spare;
        job.routes_per_input = 1;
    }
    multiply_experts(device.gpu, job, routing, token_count(device));
}

/* `spare` has room for an input for each route. */
static void multiply_routes(rq_device &device, const rq_stack &stack, const routing &routing,
                            const bf16 *inputs, int routes_per_input, bf16 *outputs, bf16 *spare) {
    experts_job job = {stack, {0, routing.experts}, inputs, routes_per_input, outputs};
    if (!stack.on_host)
        return multiply_range(device, job, routing, spare);
    const int room = int(device.landing_bytes / stack.bytes());
    uint8_t *place = device.landing;
    job.stack = lay_out(stack, room, place);
    for (int first = 0; first < routing.experts; first += room) {
        job.range = {first, std::min(room, routing.experts - first)};
        fetch_experts(device.gpu, stack, job.stack, routing, job.range);
        multiply_range(device, job, routing, spare);
    }
}

/* From `narrow` to `results`. This and the next say whether the pass goes on. */
static bool apply_routed(rq_device &device, const rq_mixture &weights, const routing &routing) {
    const activations &work = device.work;
    const int count = token_count(device);
    auto *results = static_cast<bf16 *>(work.results);
    const auto project = [&](const rq_stack *stack, const float *bias, const bf16 *inputs,
                             int routes_per_input, bf16 *outputs, bf16 *spare) {
        multiply_routes(device, *stack, routing, inputs, routes_per_input, outputs, spare);
        if (bias)
            add_expert_bias(device.gpu, routing, outputs, bias, count, stack->rows);
    };
    project(weights.gate, weights.gate_bias, work.narrow, routing.per_token, work.gate, results);
    project(weights.up, weights.up_bias, work.narrow, routing.per_token, work.up, results);
    activate(device.gpu, activation_of(device), work.gate, work.up, count * routing.per_token,
             weights.gate->rows, inputs_at(device, work.gate));
    if (!show_experts(device, weights))
        return false;
    project(weights.down, weights.down_bias, work.gate, 1, results, work.up);
    return true;
}

template <class T> static bool apply_shared(rq_device &device, const rq_feed_forward &weights) {
    expand_batch(device, weights);
    if (!show_shared_expert(device, weights))
        return false;
    project_batch(device, device.work.gate, weights.down,
                  static_cast<T *>(device.work.shared_results));
    return true;
}

static void run_batch(rq_device &device, const rq_mixture &weights, const routing &routing) {
    const rq_mixture_sizes &m = device.architecture->mixture;
    if (device.batch->routes)
        device.gpu.copy(device.batch->routes, routing.routes,
                        device.batch->count * m.routes * sizeof(rq_route));
    if (m.beside_dense) {
        if (begin_block(device, weights.norm, {}) && apply_routed(device, weights, routing) &&
            begin_block(device, weights.shared.norm, {}) &&
            apply_shared<float>(device, weights.shared))
            join_branches<bf16>(device, weights, routing);
    } else if (apply_routed(device, weights, routing) &&
               (!m.shared_width || apply_shared<bf16>(device, weights.shared))) {
        add_results<bf16>(device, routing);
    }
}

void mixture(rq_device *device, const rq_mixture *weights) {
    const rq_mixture_sizes &m = device->architecture->mixture;
    const activations &work = device->work;
    if (!project_stream(
            *device, "router", m.beside_dense ? weights->router_norm : weights->norm,
            {{weights->router, work.router_logits}, {weights->shared_share, work.shares}}))
        return;
    const routing routing = {int(m.experts), int(m.routes), work.routes,
                             device->batch ? work.loads : nullptr, work.members};
    route(device->gpu, routing, {m, weights->choice_bias, weights->expert_scales},
          work.router_logits, token_count(*device));
    (device->batch ? run_batch : run_token)(*device, *weights, routing);
}

} // namespace rq
