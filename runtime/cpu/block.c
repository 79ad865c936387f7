/* The steps with which every block begins and ends. */
#include <string.h>

#include "runtime/cpu/device.h"

rq_inputs rq_cpu_batch_with(const rq_device *device, rq_inputs inputs, size_t cols) {
    const size_t padded = rq_round_up(cols, RQ_BLOCK);
    inputs.stride = padded / RQ_BLOCK;
    for (size_t t = 0; padded > cols && t < device->batch->count; t++)
        memset(inputs.values + t * padded + cols, 0, (padded - cols) * sizeof(float));
    return rq_cpu_batch_of(device, inputs);
}

void rq_cpu_norm_token(const rq_device *device, const rq_norm *norm, size_t token, size_t row) {
    const rq_architecture *a = device->architecture;
    const rq_inputs normed = rq_inputs_from(device->normed, row, 1);
    rq_norm_row(a, normed.values, device->stream + token * a->hidden, norm);
    rq_cpu_round_one(device, normed);
}

static void norm_token(void *context, size_t token) {
    const rq_cpu_block *block = context;
    rq_cpu_norm_token(block->device, block->weights, token, token);
}

void rq_cpu_norm_stream(rq_device *device, const rq_norm *norm) {
    rq_parallel_each(device->batch->count, norm_token, &(rq_cpu_block){device, norm});
}

bool rq_cpu_show(rq_device *device, rq_projection readers, rq_inputs inputs) {
    readers.inputs = inputs.values;
    readers.count = inputs.count;
    readers.stride = inputs.stride * RQ_BLOCK;
    return rq_show(device->batch, &device->ended, &readers);
}

bool rq_cpu_begin_block(rq_device *device, const rq_norm *norm, rq_projection readers) {
    if (device->ended)
        return false;
    rq_cpu_norm_stream(device, norm);
    return rq_cpu_show(device, readers, rq_cpu_batch_of(device, device->normed));
}

static void add_normed_result(void *context, size_t token) {
    const rq_cpu_block *block = context;
    const rq_architecture *a = block->device->architecture;
    float *result = block->device->results + token * a->hidden;
    rq_norm_row(a, result, result, block->weights);
    rq_add_scaled(block->device->stream + token * a->hidden, result, 1, a->hidden);
}

void rq_cpu_end_block(rq_device *device, const rq_linear *last, rq_inputs inputs,
                      const rq_norm *post_norm) {
    const bool is_normed = post_norm && post_norm->weight;
    if (!rq_cpu_show(device, (rq_projection){{last->weight}, .adds_to_stream = !is_normed}, inputs))
        return;
    const rq_cpu_target target = {*last, is_normed ? device->results : device->stream,
                                  .add = !is_normed};
    rq_cpu_round(device, inputs);
    rq_cpu_apply(device, &target, 1, inputs);
    if (is_normed)
        rq_parallel_each(inputs.count, add_normed_result, &(rq_cpu_block){device, post_norm});
}

static void add_layer_input(rq_device *device, const rq_layer_end *weights) {
    const rq_architecture *a = device->architecture;
    if (!rq_cpu_begin_block(device, &(rq_norm){0},
                            (rq_projection){.readers = {weights->gate.weight}}))
        return;
    rq_cpu_apply(device, &(rq_cpu_target){weights->gate, .outputs = device->layer_inputs}, 1,
                 rq_cpu_batch_of(device, device->normed));
    const rq_inputs gated = rq_cpu_batch_with(device, device->gated, a->layer_input);
    for (size_t t = 0; t < gated.count; t++)
        rq_gate_layer_input(a, weights, rq_inputs_from(gated, t, 1).values,
                            device->layer_inputs + t * a->layer_input,
                            device->carried + t * a->carried);
    rq_cpu_end_block(device, &weights->output, gated, &weights->post_norm);
}

void rq_cpu_end_layer(rq_device *device, const rq_layer_end *weights) {
    if (weights->gate.weight)
        add_layer_input(device, weights);
    const float scale = *weights->scale;
    for (size_t i = 0; i < device->batch->count * device->architecture->hidden; i++)
        device->stream[i] *= scale;
}
