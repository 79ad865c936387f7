/* The dense block, and the mixture of experts that is made of such blocks. */
#include <string.h>

#include "runtime/reference/device.h"
#include "runtime/routing.h"

struct activating {
    const rq_device *device;
    size_t width;
    bool gated;
};

static void activate_row(void *context, size_t row) {
    const struct activating *work = context;
    const rq_activation activation = work->device->architecture->activation;
    float *ups = work->device->ups;
    rq_clamp_gate(work->device->architecture, work->device->gates + row * work->width,
                  ups + row * work->width, work->width);
    for (size_t i = row * work->width; i < (row + 1) * work->width; i++)
        ups[i] = work->gated ? ups[i] * rq_activate(activation, work->device->gates[i])
                             : rq_activate(activation, ups[i]);
}

/* Leaves the inputs of the block's last projection in `ups`. */
static void activate(rq_device *device, const rq_feed_forward *weights, const float *inputs,
                     size_t count) {
    const bool gated = weights->gate.weight;
    if (gated)
        rq_reference_apply(device, &weights->gate, inputs, count, device->gates, false);
    rq_reference_apply(device, &weights->up, inputs, count, device->ups, false);
    rq_parallel_each(count, activate_row,
                     &(struct activating){device, weights->up.weight->rows, gated});
}

void rq_reference_feed_forward(rq_device *device, const rq_feed_forward *weights) {
    if (!rq_reference_begin_block(device, &weights->norm, rq_first_readers(weights)))
        return;
    activate(device, weights, device->normed, device->batch->count);
    rq_reference_end_block(device, &weights->down, device->ups, &weights->post_norm);
}

void rq_reference_end_layer(rq_device *device, const rq_layer_end *weights) {
    const rq_architecture *a = device->architecture;
    const size_t count = device->batch->count, size = a->layer_input;
    const rq_projection readers = {.readers = {weights->gate.weight}};
    if (size && rq_reference_begin_block(device, &(rq_norm){0}, readers)) {
        rq_reference_apply(device, &weights->gate, device->normed, count, device->gates, false);
        for (size_t t = 0; t < count; t++)
            rq_gate_layer_input(a, weights, device->ups + t * size, device->gates + t * size,
                                device->carried + t * a->carried);
        rq_reference_end_block(device, &weights->output, device->ups, &weights->post_norm);
    }
    for (size_t i = 0; i < count * a->hidden; i++)
        device->stream[i] *= *weights->scale;
}

/* An expert's block, from the inputs that `shown` has to `results`. */
static bool apply_block(rq_device *device, const rq_feed_forward *weights, rq_projection shown,
                        const void *last_reader) {
    if (!rq_show(device->batch, &device->ended, &shown))
        return false;
    activate(device, weights, shown.inputs, shown.count);
    shown = (rq_projection){
        {last_reader},          device->ups,  shown.count, weights->down.weight->cols,
        .adds_to_stream = true, shown.expert, shown.shares};
    if (!rq_show(device->batch, &device->ended, &shown))
        return false;
    rq_reference_apply(device, &weights->down, device->ups, shown.count, device->results, false);
    return true;
}

static void add_result(rq_device *device, size_t row, size_t token) {
    const size_t hidden = device->architecture->hidden;
    float *sums = device->architecture->mixture.beside_dense ? device->routed : device->stream;
    rq_add_scaled(sums + token * hidden, device->results + row * hidden, device->shares[row],
                  hidden);
}

static void apply_expert(rq_device *device, const rq_mixture *weights, size_t expert,
                         const uint32_t *order, size_t count) {
    const size_t hidden = device->architecture->hidden;
    const rq_mixture_sizes *m = &device->architecture->mixture;
    const rq_stack *stacks[] = {weights->gate, weights->up, weights->down};
    rq_matrix matrices[RQ_COUNT(stacks)];
    for (size_t i = 0; i < RQ_COUNT(stacks); i++) {
        const rq_tensor *tensor = stacks[i]->tensor;
        const size_t rows = rq_tensor_rows(tensor);
        matrices[i] = (rq_matrix){rows, rq_tensor_cols(tensor),
                                  device->expert + i * m->width * hidden, tensor->rounding, expert};
        if (device->failed ||
            !rq_tensor_read(tensor, expert * rows, rows, matrices[i].values, device->error)) {
            device->failed = true;
            return;
        }
    }
    for (size_t i = 0; i < count; i++) {
        memcpy(device->gathered + i * hidden, device->normed + order[i] / m->routes * hidden,
               hidden * sizeof(float));
        device->shares[i] = device->routes[order[i]].weight;
    }
    const rq_feed_forward block = rq_expert_block(device->architecture, weights, expert,
                                                  &matrices[0], &matrices[1], &matrices[2]);
    const rq_projection shown = {
        {weights->gate, weights->up}, device->gathered, count, hidden, .expert = expert,
        .shares = device->shares};
    if (apply_block(device, &block, shown, weights->down))
        for (size_t i = 0; i < count; i++)
            add_result(device, i, order[i] / m->routes);
}

static void apply_shared_expert(rq_device *device, const rq_mixture *weights) {
    const rq_architecture *a = device->architecture;
    const rq_feed_forward *block = &weights->shared;
    const size_t count = device->batch->count;
    if (a->mixture.shared_gate)
        rq_reference_apply(device, &weights->shared_share, device->normed, count, device->shares,
                           false);
    for (size_t t = 0; t < count; t++)
        device->shares[t] = a->mixture.shared_gate ? rq_sigmoid(device->shares[t]) : 1;
    if (a->mixture.beside_dense)
        rq_reference_begin_block(device, &block->norm, (rq_projection){0});
    const rq_projection shown = {{block->gate.weight, block->up.weight},
                                 device->normed,
                                 count,
                                 a->hidden,
                                 .shares = device->shares};
    if (!apply_block(device, block, shown, block->down.weight))
        return;
    for (size_t t = 0, at = 0; t < count; t++, at += a->hidden)
        if (a->mixture.beside_dense)
            rq_join_branches(a, weights, device->stream + at, device->routed + at,
                             device->results + at);
        else
            add_result(device, t, t);
}

void rq_reference_mixture(rq_device *device, const rq_mixture *weights) {
    const rq_mixture_sizes *m = &device->architecture->mixture;
    const size_t count = device->batch->count;
    float *logits = device->router_logits;
    const rq_norm *router_norm = m->beside_dense ? &weights->router_norm : &weights->norm;
    if (!rq_reference_begin_block(device, router_norm, rq_router_readers(weights)))
        return;
    rq_reference_apply(device, &weights->router, device->normed, count, logits, false);
    for (size_t t = 0; t < count; t++)
        rq_route_token(m, weights, logits + t * m->experts, device->routes + t * m->routes);
    if (device->batch->routes)
        memcpy(device->batch->routes, device->routes, count * m->routes * sizeof(rq_route));
    if (m->beside_dense) {
        rq_reference_begin_block(device, &weights->norm, (rq_projection){0});
        memset(device->routed, 0, count * device->architecture->hidden * sizeof(float));
    }

    uint32_t starts[RQ_MAX_EXPERTS + 1];
    rq_group_routes(device->routes, count * m->routes, m->experts, starts, device->order);
    for (size_t e = 0; e < m->experts && !device->ended; e++)
        if (starts[e] < starts[e + 1])
            apply_expert(device, weights, e, device->order + starts[e], starts[e + 1] - starts[e]);
    if (m->shared_width)
        apply_shared_expert(device, weights);
}
