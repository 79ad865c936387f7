/* The steps with which every block begins and ends. */
#include "runtime/cpu/device.h"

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

bool rq_cpu_show(rq_device *device, rq_projection readers, rq_inputs inputs) {
    readers.inputs = inputs.values;
    readers.count = inputs.count;
    readers.stride = inputs.stride * RQ_BLOCK;
    return rq_show(device->batch, &device->ended, &readers);
}

bool rq_cpu_begin_block(rq_device *device, const rq_norm *norm, rq_projection readers) {
    if (device->ended)
        return false;
    rq_parallel_each(device->batch->count, norm_token, &(rq_cpu_block){device, norm});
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
