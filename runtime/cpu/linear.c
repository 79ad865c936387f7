/* Norms, linear layers and the gated feed-forward block. */
#include <string.h>

#include "runtime/cpu/device.h"

typedef float tile[RQ_CPU_BATCH][RQ_PANEL];

void rq_cpu_norm(rq_device *device, const float *weights) {
    const rq_architecture *a = device->architecture;
    const rq_inputs *normed = &device->normed;
#pragma omp for
    for (size_t t = 0; t < device->batch->count; t++) {
        float *values = normed->values + t * normed->stride * RQ_BLOCK;
        rq_norm(values, device->stream + t * a->hidden, weights, a->hidden, a->norm_epsilon);
        device->kernels->round(normed->rounded + t * normed->stride, values, normed->stride);
    }
}

void rq_cpu_round(const rq_device *device, const rq_inputs *inputs, size_t count) {
#pragma omp for
    for (size_t t = 0; t < count; t++)
        device->kernels->round(inputs->rounded + t * inputs->stride,
                               inputs->values + t * inputs->stride * RQ_BLOCK, inputs->stride);
}

static void multiply_panel(const rq_device *device, const rq_linear *linear, size_t panel,
                           const rq_inputs *inputs, tile outputs) {
    const rq_panels *panels = &linear->weight->panels;
    device->kernels->products[panels->kind](panels, panel, inputs, outputs[0], RQ_PANEL);
    for (size_t t = 0; linear->bias && t < inputs->count; t++)
        for (size_t lane = 0; lane < RQ_PANEL; lane++)
            outputs[t][lane] += linear->bias[panel * RQ_PANEL + lane];
}

void rq_cpu_apply_panel(const rq_device *device, const rq_cpu_target *target, size_t panel,
                        rq_inputs inputs) {
    _Alignas(64) tile results;
    multiply_panel(device, &target->linear, panel, &inputs, results);
    const size_t rows = target->linear.weight->panels.rows, first = panel * RQ_PANEL;
    const size_t lanes = rq_min(RQ_PANEL, rows - first);
    for (size_t t = 0; t < inputs.count; t++) {
        float *outputs = target->outputs + t * rows + first;
        if (target->add)
            for (size_t lane = 0; lane < lanes; lane++)
                outputs[lane] += results[t][lane];
        else
            memcpy(outputs, results[t], lanes * sizeof(float));
    }
}

/* Guided shares are long runs of memory, yet a thread that falls behind holds up no other. */
void rq_cpu_apply(const rq_device *device, const rq_cpu_target *targets, size_t target_count,
                  rq_inputs inputs, size_t count) {
    size_t total = 0;
    for (size_t i = 0; i < target_count; i++)
        total += targets[i].linear.weight->panels.count;
    inputs.count = count;
#pragma omp for schedule(guided)
    for (size_t index = 0; index < total; index++) {
        const rq_cpu_target *target = targets;
        size_t panel = index;
        for (; panel >= target->linear.weight->panels.count; target++)
            panel -= target->linear.weight->panels.count;
        rq_cpu_apply_panel(device, target, panel, inputs);
    }
}

/* A panel's outputs are one block of the next product's inputs, so they are rounded on the spot. */
void rq_cpu_gate_panel(const rq_device *device, const rq_feed_forward *weights, size_t panel,
                       rq_inputs inputs, rq_inputs gated) {
    _Alignas(64) tile gates, ups;
    multiply_panel(device, &weights->gate, panel, &inputs, gates);
    multiply_panel(device, &weights->up, panel, &inputs, ups);
    for (size_t t = 0; t < inputs.count; t++) {
        const size_t block = t * gated.stride + panel;
        device->kernels->gate(gated.values + block * RQ_BLOCK, gates[t], ups[t]);
        device->kernels->round(gated.rounded + block, gated.values + block * RQ_BLOCK, 1);
    }
}

void rq_cpu_apply_block(const rq_device *device, const rq_feed_forward *weights, float *outputs,
                        bool add) {
    const size_t count = device->batch->count;
#pragma omp for schedule(guided)
    for (size_t panel = 0; panel < weights->gate.weight->panels.count; panel++)
        rq_cpu_gate_panel(device, weights, panel, rq_inputs_from(device->normed, 0, count),
                          device->gated);
    rq_cpu_apply(device, &(rq_cpu_target){weights->down, outputs, add}, 1, device->gated, count);
}

void rq_cpu_feed_forward(rq_device *device, const rq_feed_forward *weights) {
    rq_cpu_norm(device, weights->norm);
    rq_cpu_apply_block(device, weights, device->stream, true);
}
