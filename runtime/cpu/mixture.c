/* Routed experts. A batch's routes are sorted by expert, so each expert is read once. */
#include <string.h>

#include "runtime/cpu/device.h"
#include "runtime/routing.h"

static void route_token(void *context, size_t token) {
    const rq_device *device = ((const rq_cpu_block *)context)->device;
    const rq_mixture_sizes *m = &device->architecture->mixture;
    rq_route_token(m, ((const rq_cpu_block *)context)->weights,
                   device->routing.logits + token * m->experts,
                   device->routing.routes + token * m->routes);
    device->routing.shares[token] = m->shared_gate ? rq_sigmoid(device->routing.shares[token]) : 1;
}

static void choose_experts(rq_device *device, const rq_mixture *weights) {
    const rq_mixture_sizes *m = &device->architecture->mixture;
    rq_cpu_routing *routing = &device->routing;
    const size_t count = device->batch->count;
    const rq_cpu_target targets[] = {{weights->router, .outputs = routing->logits},
                                     {weights->shared_share, .outputs = routing->shares}};
    rq_cpu_apply(device, targets, m->shared_gate ? 2 : 1, rq_cpu_batch_of(device, device->normed));
    rq_parallel_each(count, route_token, &(rq_cpu_block){device, weights});
    if (device->batch->routes)
        memcpy(device->batch->routes, routing->routes, count * m->routes * sizeof(rq_route));
    rq_group_routes(routing->routes, count * m->routes, m->experts, routing->starts,
                    routing->order);
    routing->active_count = 0;
    for (uint32_t expert = 0; expert < m->experts; expert++)
        if (routing->starts[expert] < routing->starts[expert + 1])
            routing->active[routing->active_count++] = expert;
}

static void gather_input(void *context, size_t row) {
    const rq_device *device = ((const rq_cpu_block *)context)->device;
    const rq_mixture *weights = ((const rq_cpu_block *)context)->weights;
    const rq_cpu_routing *routing = &device->routing;
    const size_t routes = device->architecture->mixture.routes, blocks = device->normed.stride;
    const rq_inputs from = rq_inputs_from(device->normed, routing->order[row] / routes, 1);
    const rq_inputs to = rq_inputs_from(routing->gathered, row, 1);
    routing->row_of[routing->order[row]] = (uint32_t)row;
    routing->weights[row] = routing->routes[routing->order[row]].weight;
    if (device->bf16) {
        memcpy(to.pairs, from.pairs, blocks * RQ_BLOCK * sizeof(uint16_t));
    } else {
        memcpy(to.rounded, from.rounded, blocks * sizeof(rq_rounded));
        memcpy(to.outliers, from.outliers, blocks * RQ_OUTLIERS_A_BLOCK * sizeof(rq_outlier));
    }
    if (device->batch->watch || !device->kernels->rounds ||
        !rq_panel_is_integer(weights->gate->layout.kind) ||
        !rq_panel_is_integer(weights->up->layout.kind))
        memcpy(to.values, from.values, blocks * RQ_BLOCK * sizeof(float));
}

/* Experts that are in memory together. */
struct wave {
    rq_device *device;
    const rq_mixture *weights;
    const uint32_t *experts;
    size_t count;
};

static rq_inputs rows_of(const rq_cpu_routing *routing, rq_inputs inputs, size_t expert) {
    return rq_inputs_from(inputs, routing->starts[expert],
                          routing->starts[expert + 1] - routing->starts[expert]);
}

static void activate_panel(void *context, size_t index) {
    const struct wave *wave = context;
    const rq_cpu_routing *routing = &wave->device->routing;
    const size_t panels = wave->weights->gate->layout.count, expert = wave->experts[index / panels];
    const rq_matrix gate = rq_cpu_expert(wave->weights->gate, expert);
    const rq_matrix up = rq_cpu_expert(wave->weights->up, expert);
    const rq_feed_forward block =
        rq_expert_block(wave->device->architecture, wave->weights, expert, &gate, &up, NULL);
    rq_cpu_activate_panel(wave->device, &block, index % panels,
                          rows_of(routing, routing->gathered, expert),
                          rows_of(routing, routing->gated, expert));
}

static void down_panel(void *context, size_t index) {
    const struct wave *wave = context;
    const rq_cpu_routing *routing = &wave->device->routing;
    const size_t panels = wave->weights->down->layout.count, expert = wave->experts[index / panels];
    const rq_matrix down = rq_cpu_expert(wave->weights->down, expert);
    float *results = routing->results + routing->starts[expert] * down.panels.rows;
    const rq_feed_forward block =
        rq_expert_block(wave->device->architecture, wave->weights, expert, NULL, NULL, &down);
    rq_cpu_apply_panel(wave->device, &(rq_cpu_target){block.down, .outputs = results},
                       index % panels, rows_of(routing, routing->gated, expert));
}

static bool show_expert(const struct wave *wave, size_t expert) {
    const rq_cpu_routing *routing = &wave->device->routing;
    const rq_mixture *weights = wave->weights;
    const float *shares = routing->weights + routing->starts[expert];
    const rq_projection first = {{weights->gate, weights->up}, .expert = expert, .shares = shares};
    const rq_projection last = {
        {weights->down}, .adds_to_stream = true, .expert = expert, .shares = shares};
    return rq_cpu_show(wave->device, first, rows_of(routing, routing->gathered, expert)) &&
           rq_cpu_show(wave->device, last, rows_of(routing, routing->gated, expert));
}

static void apply_experts(struct wave wave) {
    const rq_cpu_routing *routing = &wave.device->routing;
    const size_t first = routing->starts[wave.experts[0]];
    const size_t end = routing->starts[wave.experts[wave.count - 1] + 1];
    rq_parallel_each(wave.count * wave.weights->gate->layout.count, activate_panel, &wave);
    for (size_t i = 0; wave.device->batch->watch && i < wave.count; i++)
        if (!show_expert(&wave, wave.experts[i]))
            return;
    rq_cpu_round(wave.device, rq_inputs_from(routing->gated, first, end - first));
    rq_parallel_each(wave.count * wave.weights->down->layout.count, down_panel, &wave);
}

static void apply_shared_expert(rq_device *device, const rq_feed_forward *weights) {
    rq_projection first = rq_first_readers(weights);
    first.shares = device->routing.shares;
    const rq_projection last = {
        {weights->down.weight}, .adds_to_stream = true, .shares = first.shares};
    if (weights->norm.weight)
        rq_cpu_norm_stream(device, &weights->norm);
    if (!rq_cpu_show(device, first, rq_cpu_batch_of(device, device->normed)))
        return;
    const rq_inputs gated = rq_cpu_activate(device, weights);
    if (!rq_cpu_show(device, last, gated))
        return;
    rq_cpu_round(device, gated);
    rq_cpu_apply(device, &(rq_cpu_target){weights->down, .outputs = device->routing.shared}, 1,
                 gated);
}

/* In the order of the token's routes, whichever thread or wave computed them. */
static void add_results(void *context, size_t token) {
    const rq_device *device = ((const rq_cpu_block *)context)->device;
    const rq_cpu_routing *routing = &device->routing;
    const rq_mixture_sizes *m = &device->architecture->mixture;
    const size_t hidden = device->architecture->hidden;
    float *stream = device->stream + token * hidden, *shared = routing->shared + token * hidden;
    float *sum = m->beside_dense
                     ? memset(device->results + token * hidden, 0, hidden * sizeof(float))
                     : stream;
    for (size_t i = token * m->routes; i < (token + 1) * m->routes; i++)
        rq_add_scaled(sum, routing->results + routing->row_of[i] * hidden,
                      routing->routes[i].weight, hidden);
    if (m->beside_dense)
        rq_join_branches(device->architecture, ((const rq_cpu_block *)context)->weights, stream,
                         sum, shared);
    else if (m->shared_width)
        rq_add_scaled(stream, shared, routing->shares[token], hidden);
}

void rq_cpu_mixture(rq_device *device, const rq_mixture *weights) {
    const rq_cpu_routing *routing = &device->routing;
    const rq_stack *const stacks[] = {weights->gate, weights->up, weights->down};
    const bool beside_dense = device->architecture->mixture.beside_dense;
    if (!rq_cpu_begin_block(device, beside_dense ? &weights->router_norm : &weights->norm,
                            rq_router_readers(weights)))
        return;
    choose_experts(device, weights);
    if (beside_dense)
        rq_cpu_norm_stream(device, &weights->norm);
    rq_parallel_each(device->batch->count * device->architecture->mixture.routes, gather_input,
                     &(rq_cpu_block){device, weights});

    /* A routed expert has too few tokens to repay turning its weights into pairs. */
    const bool makes_pairs = device->makes_pairs;
    device->makes_pairs = device->bf16;
    /* Where the experts do not all fit in memory, they take turns. */
    const size_t wave = rq_min(stacks[0]->places, rq_min(stacks[1]->places, stacks[2]->places));
    for (size_t done = 0; done < routing->active_count && !device->ended; done += wave) {
        const size_t count = rq_min(wave, routing->active_count - done);
        if (wave < device->architecture->mixture.experts)
            rq_cpu_page_in(device, stacks, RQ_COUNT(stacks), routing->active + done, count);
        apply_experts((struct wave){device, weights, routing->active + done, count});
    }
    device->makes_pairs = makes_pairs;
    if (device->architecture->mixture.shared_width)
        apply_shared_expert(device, &weights->shared);
    if (!device->ended)
        rq_parallel_each(device->batch->count, add_results, &(rq_cpu_block){device, weights});
}
