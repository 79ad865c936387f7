/* Linear layers, and the dense and routed blocks that are made of them. */
#include <string.h>

#include "runtime/reference/device.h"

void rq_reference_apply(const rq_device *device, const rq_linear *linear, const float *inputs,
                        size_t count, float *outputs, bool add) {
    const rq_matrix *matrix = linear->weight;
    const rq_batch *batch = device->batch;
    if (batch && batch->tap)
        batch->tap(batch->tap_context,
                   &(rq_tapped){matrix->tensor, matrix->expert, matrix->values, inputs, count});
    rq_gemm(rq_dense_of(outputs, count, matrix->rows), 1, rq_dense_of(inputs, count, matrix->cols),
            rq_transposed(rq_dense_of(matrix->values, matrix->rows, matrix->cols)), add);
    for (size_t t = 0; linear->bias && t < count; t++)
        rq_add_scaled(outputs + t * matrix->rows, linear->bias, 1, matrix->rows);
}

void rq_reference_norm(rq_device *device, const float *weights) {
    rq_norm_rows(device->architecture, device->normed, device->stream, weights,
                 device->batch->count);
}

static void apply_block(rq_device *device, const rq_feed_forward *weights, const float *inputs,
                        size_t count, float *outputs, bool add) {
    rq_reference_apply(device, &weights->gate, inputs, count, device->gates, false);
    rq_reference_apply(device, &weights->up, inputs, count, device->ups, false);
    rq_gate_rows(device->ups, device->gates, count, weights->up.weight->rows);
    rq_reference_apply(device, &weights->down, device->ups, count, outputs, add);
}

void rq_reference_feed_forward(rq_device *device, const rq_feed_forward *weights) {
    rq_reference_norm(device, weights->norm);
    apply_block(device, weights, device->normed, device->batch->count, device->stream, true);
}

static void add_result(rq_device *device, size_t row, size_t token, float weight) {
    const size_t hidden = device->architecture->hidden;
    rq_add_scaled(device->stream + token * hidden, device->results + row * hidden, weight, hidden);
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
        matrices[i] = (rq_matrix){tensor, expert, rows, rq_tensor_cols(tensor),
                                  device->expert + i * m->width * hidden};
        if (device->failed ||
            !rq_tensor_read(tensor, expert * rows, rows, matrices[i].values, device->error)) {
            device->failed = true;
            return;
        }
    }
    for (size_t i = 0; i < count; i++)
        memcpy(device->gathered + i * hidden, device->normed + order[i] / m->routes * hidden,
               hidden * sizeof(float));
    const rq_feed_forward block = {
        .gate.weight = &matrices[0], .up.weight = &matrices[1], .down.weight = &matrices[2]};
    apply_block(device, &block, device->gathered, count, device->results, false);
    for (size_t i = 0; i < count; i++)
        add_result(device, i, order[i] / m->routes, device->routes[order[i]].weight);
}

void rq_reference_mixture(rq_device *device, const rq_mixture *weights) {
    const rq_mixture_sizes *m = &device->architecture->mixture;
    const size_t count = device->batch->count;
    float *logits = device->router_logits;
    rq_reference_norm(device, weights->norm);
    rq_reference_apply(device, &weights->router, device->normed, count, logits, false);
    for (size_t t = 0; t < count; t++)
        rq_route_token(m, logits + t * m->experts, device->routes + t * m->routes);
    if (device->batch->routes)
        memcpy(device->batch->routes, device->routes, count * m->routes * sizeof(rq_route));

    uint32_t starts[RQ_MAX_EXPERTS + 1];
    rq_group_routes(device->routes, count * m->routes, m->experts, starts, device->order);
    for (size_t e = 0; e < m->experts; e++)
        if (starts[e] < starts[e + 1])
            apply_expert(device, weights, e, device->order + starts[e], starts[e + 1] - starts[e]);
    if (!m->shared_width)
        return;
    rq_reference_apply(device, &weights->shared_share, device->normed, count, logits, false);
    apply_block(device, &weights->shared, device->normed, count, device->results, false);
    for (size_t t = 0; t < count; t++)
        add_result(device, t, t, rq_sigmoid(logits[t]));
}
