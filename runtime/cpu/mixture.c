/* Routed experts. A batch's routes are sorted by expert, so each expert is read once. */
#include <string.h>

#include "runtime/cpu/device.h"

static void choose_experts(rq_device *device, const rq_mixture *weights) {
    const rq_mixture_sizes *m = &device->architecture->mixture;
    rq_cpu_routing *routing = &device->routing;
    const size_t count = device->batch->count;
    const rq_cpu_target targets[] = {{weights->router, routing->logits, false},
                                     {weights->shared_share, routing->shares, false}};
    rq_cpu_apply(device, targets, m->shared_width ? 2 : 1, device->normed, count);
#pragma omp for
    for (size_t t = 0; t < count; t++)
        rq_route_token(m, routing->logits + t * m->experts, routing->routes + t * m->routes);
#pragma omp single
    {
        if (device->batch->routes)
            memcpy(device->batch->routes, routing->routes, count * m->routes * sizeof(rq_route));
        rq_group_routes(routing->routes, count * m->routes, m->experts, routing->starts,
                        routing->order);
        routing->active_count = 0;
        for (uint32_t expert = 0; expert < m->experts; expert++)
            if (routing->starts[expert] < routing->starts[expert + 1])
                routing->active[routing->active_count++] = expert;
    }
}

static void gather_inputs(rq_device *device, const rq_mixture *weights) {
    const rq_cpu_routing *routing = &device->routing;
    const size_t routes = device->architecture->mixture.routes, blocks = device->normed.stride;
    const bool floats = !device->kernels->rounds ||
                        !rq_panel_is_integer(weights->gate->layout.kind) ||
                        !rq_panel_is_integer(weights->up->layout.kind);
#pragma omp for
    for (size_t row = 0; row < device->batch->count * routes; row++) {
        const rq_inputs from = rq_inputs_from(device->normed, routing->order[row] / routes, 1);
        const rq_inputs to = rq_inputs_from(routing->gathered, row, 1);
        routing->row_of[routing->order[row]] = (uint32_t)row;
        memcpy(to.rounded, from.rounded, blocks * sizeof(rq_rounded));
        if (floats)
            memcpy(to.values, from.values, blocks * RQ_BLOCK * sizeof(float));
    }
}

static rq_inputs rows_of(const rq_cpu_routing *routing, rq_inputs inputs, size_t expert) {
    return rq_inputs_from(inputs, routing->starts[expert],
                          routing->starts[expert + 1] - routing->starts[expert]);
}

static void apply_experts(rq_device *device, const rq_mixture *weights, const uint32_t *experts,
                          size_t count) {
    const rq_cpu_routing *routing = &device->routing;
    const size_t hidden = device->architecture->hidden;
#pragma omp for collapse(2) schedule(guided)
    for (size_t i = 0; i < count; i++)
        for (size_t panel = 0; panel < weights->gate->layout.count; panel++) {
            const rq_matrix gate = rq_cpu_expert(weights->gate, experts[i]);
            const rq_matrix up = rq_cpu_expert(weights->up, experts[i]);
            rq_cpu_gate_panel(device, &(rq_feed_forward){.gate.weight = &gate, .up.weight = &up},
                              panel, rows_of(routing, routing->gathered, experts[i]),
                              rows_of(routing, routing->gated, experts[i]));
        }
#pragma omp for collapse(2) schedule(guided)
    for (size_t i = 0; i < count; i++)
        for (size_t panel = 0; panel < weights->down->layout.count; panel++) {
            const rq_matrix down = rq_cpu_expert(weights->down, experts[i]);
            float *results = routing->results + routing->starts[experts[i]] * hidden;
            rq_cpu_apply_panel(device, &(rq_cpu_target){{&down, NULL}, results, false}, panel,
                               rows_of(routing, routing->gated, experts[i]));
        }
}

static void add_scaled(float *restrict to, const float *restrict from, float scale, size_t size) {
    for (size_t i = 0; i < size; i++)
        to[i] += scale * from[i];
}

/* In the order of a token's routes, whichever thread or wave computed them. */
static void add_results(rq_device *device) {
    const rq_cpu_routing *routing = &device->routing;
    const rq_mixture_sizes *m = &device->architecture->mixture;
    const size_t hidden = device->architecture->hidden;
#pragma omp for
    for (size_t t = 0; t < device->batch->count; t++) {
        float *stream = device->stream + t * hidden;
        for (size_t i = t * m->routes; i < (t + 1) * m->routes; i++)
            add_scaled(stream, routing->results + routing->row_of[i] * hidden,
                       routing->routes[i].weight, hidden);
        if (m->shared_width)
            add_scaled(stream, routing->shared + t * hidden, rq_sigmoid(routing->shares[t]),
                       hidden);
    }
}

void rq_cpu_mixture(rq_device *device, const rq_mixture *weights) {
    const rq_cpu_routing *routing = &device->routing;
    const rq_stack *const stacks[] = {weights->gate, weights->up, weights->down};
    rq_cpu_norm(device, weights->norm);
    choose_experts(device, weights);
    gather_inputs(device, weights);

    /* Where the experts do not all fit in memory, they take turns. */
    const size_t wave = rq_min(stacks[0]->places, rq_min(stacks[1]->places, stacks[2]->places));
    for (size_t done = 0; done < routing->active_count; done += wave) {
        const size_t count = rq_min(wave, routing->active_count - done);
        if (wave < device->architecture->mixture.experts)
            rq_cpu_page_in(device, stacks, RQ_COUNT(stacks), routing->active + done, count);
        apply_experts(device, weights, routing->active + done, count);
    }
    if (device->architecture->mixture.shared_width)
        rq_cpu_apply_block(device, &weights->shared, routing->shared, false);
    add_results(device);
}
