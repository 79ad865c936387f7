/* Linear layers, and the dense block. */
#include <string.h>

#include "runtime/cpu/device.h"

typedef float tile[RQ_CPU_BATCH][RQ_PANEL];

struct application {
    const rq_device *device;
    rq_inputs inputs;
    const rq_cpu_target *targets;
};

void rq_cpu_round_one(const rq_device *device, rq_inputs input) {
    rq_cpu_forget_rotations(device);
    if (device->makes_pairs)
        rq_cpu_make_pairs(device, &input);
    if (device->store.takes_bytes)
        device->kernels->round(&input);
}

static void round_input(void *context, size_t index) {
    const struct application *work = context;
    rq_cpu_round_one(work->device, rq_inputs_from(work->inputs, index, 1));
}

void rq_cpu_round(const rq_device *device, rq_inputs inputs) {
    rq_parallel_each(inputs.count, round_input, &(struct application){device, inputs, NULL});
}

static void multiply_panel(const rq_device *device, const rq_linear *linear, size_t panel,
                           const rq_inputs *inputs, tile outputs) {
    const rq_panels *panels = &linear->weight->panels;
    if (panels->trellis)
        inputs = rq_cpu_rotated(device, panels, inputs);
    if (device->bf16)
        device->bf16->multiply((const uint32_t *)(panels->data + panel * panels->panel_bytes),
                               panels->blocks * RQ_LINE_WORDS, inputs->pairs,
                               rq_pitch_of_pairs(inputs->stride), inputs->count, outputs[0],
                               RQ_PANEL);
    else if (device->makes_pairs && rq_cpu_takes_pairs(device, panels->kind))
        rq_cpu_multiply_pairs(device, panels, panel, inputs, outputs[0]);
    else
        device->kernels->products[panels->kind](panels, panel, inputs, outputs[0], RQ_PANEL);
    const size_t lanes = rq_min(RQ_PANEL, panels->rows - panel * RQ_PANEL);
    for (size_t t = 0; linear->bias && t < inputs->count; t++)
        for (size_t lane = 0; lane < lanes; lane++)
            outputs[t][lane] += linear->bias[panel * RQ_PANEL + lane];
}

static inline void put(float *outputs, const float *results, size_t lanes, bool add) {
    if (add)
        for (size_t lane = 0; lane < lanes; lane++)
            outputs[lane] += results[lane];
    else
        memcpy(outputs, results, lanes * sizeof(float));
}

void rq_cpu_apply_panel(const rq_device *device, const rq_cpu_target *target, size_t panel,
                        rq_inputs inputs) {
    _Alignas(64) tile results;
    multiply_panel(device, &target->linear, panel, &inputs, results);
    if (target->cap != 0)
        device->kernels->cap(results[0], target->cap, inputs.count);
    const size_t rows = target->linear.weight->panels.rows, first = panel * RQ_PANEL;
    for (size_t t = 0; t < inputs.count; t++)
        if (rows - first >= RQ_PANEL) /* a constant size is a few moves */
            put(target->outputs + t * rows + first, results[t], RQ_PANEL, target->add);
        else
            put(target->outputs + t * rows + first, results[t], rows - first, target->add);
}

void rq_cpu_apply_rows(const rq_device *device, const rq_matrix *matrix, size_t first, size_t rows,
                       rq_inputs inputs, float *outputs, size_t stride) {
    _Alignas(64) tile results;
    for (size_t done = 0, lanes; done < rows; done += lanes) {
        const size_t lane = (first + done) % RQ_PANEL;
        lanes = rq_min(RQ_PANEL - lane, rows - done);
        multiply_panel(device, &(rq_linear){matrix, NULL}, (first + done) / RQ_PANEL, &inputs,
                       results);
        for (size_t t = 0; t < inputs.count; t++)
            put(outputs + t * stride + done, results[t] + lane, lanes, false);
    }
}

/* Panels are numbered through the targets. */
static void apply_panel(void *context, size_t panel) {
    const struct application *work = context;
    const rq_cpu_target *target = work->targets;
    for (; panel >= target->linear.weight->panels.count; target++)
        panel -= target->linear.weight->panels.count;
    rq_cpu_apply_panel(work->device, target, panel, work->inputs);
}

void rq_cpu_apply(const rq_device *device, const rq_cpu_target *targets, size_t target_count,
                  rq_inputs inputs) {
    size_t total = 0;
    for (size_t i = 0; i < target_count; i++)
        total += targets[i].linear.weight->panels.count;
    rq_cpu_rotate_ahead(device, targets, target_count, &inputs);
    rq_parallel_each(total, apply_panel, &(struct application){device, inputs, targets});
}

/* A panel's outputs are one block of the next product's inputs. */
void rq_cpu_activate_panel(const rq_device *device, const rq_feed_forward *weights, size_t panel,
                           rq_inputs inputs, rq_inputs gated) {
    _Alignas(64) tile gates, ups;
    const bool is_gated = weights->gate.weight;
    if (is_gated)
        multiply_panel(device, &weights->gate, panel, &inputs, gates);
    multiply_panel(device, &weights->up, panel, &inputs, ups);
    if (is_gated)
        rq_clamp_gate(device->architecture, (float *)gates, (float *)ups, inputs.count * RQ_PANEL);
    for (size_t t = 0; t < inputs.count; t++)
        device->kernels->activate(device->architecture->activation,
                                  gated.values + (t * gated.stride + panel) * RQ_BLOCK,
                                  is_gated ? gates[t] : ups[t], is_gated ? ups[t] : NULL);
}

static void activate_panel(void *context, size_t panel) {
    const rq_cpu_block *block = context;
    const rq_device *device = block->device;
    rq_cpu_activate_panel(device, block->weights, panel, rq_cpu_batch_of(device, device->normed),
                          device->gated);
}

rq_inputs rq_cpu_activate(rq_device *device, const rq_feed_forward *weights) {
    const size_t panels = weights->up.weight->panels.count;
    device->gated.stride = panels; /* a dense block and a shared expert may differ in width */
    const rq_cpu_target readers[] = {{.linear = weights->gate}, {.linear = weights->up}};
    const rq_inputs normed = rq_cpu_batch_of(device, device->normed);
    rq_cpu_rotate_ahead(device, readers, RQ_COUNT(readers), &normed);
    rq_parallel_each(panels, activate_panel, &(rq_cpu_block){device, weights});
    return rq_cpu_batch_of(device, device->gated);
}

void rq_cpu_feed_forward(rq_device *device, const rq_feed_forward *weights) {
    if (rq_cpu_begin_block(device, &weights->norm, rq_first_readers(weights)))
        rq_cpu_end_block(device, &weights->down, rq_cpu_activate(device, weights),
                         &weights->post_norm);
}
