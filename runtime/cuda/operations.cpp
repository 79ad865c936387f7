/* The embedding, delta nets, dense blocks and layers' ends. For one token, which is recorded as a
 * graph, a product takes on the steps around it. For a batch, products go through gemm and the
 * steps between them are not fused. */
#include <cmath>

#include "runtime/cuda/segments.h"

namespace rq {

static layer_inputs layer_inputs_of(const rq_device &device) {
    const rq_architecture &a = *device.architecture;
    return {device.work.carried, padded(int(a.carried)), int(a.layers), int(a.layer_input)};
}

/* No watcher sees this projection. */
static void embed_layer_inputs(rq_device &device, const rq_embedding &embedding) {
    const rq_architecture &a = *device.architecture;
    const activations &work = device.work;
    const rq_linear linear = {embedding.layer_projection, nullptr};
    if (!device.batch)
        project_token(device, "embed", work.stream, {}, matvec_job::store,
                      {{linear, work.queries}});
    else if (begin_block(device, {}, {}))
        project_batch(device, work.narrow, linear, work.queries);
    embed(device.gpu, *embedding.layer_table, sqrtf(float(a.layer_input)), nullptr,
          device.state->sites, token_count(device), work.looked_up);
    const float epsilon = a.norm_epsilon * float(a.hidden); /* in place of dividing by √hidden */
    mix_layer_inputs(device.gpu, layer_inputs_of(device), work.looked_up, work.queries,
                     embedding.layer_norm, epsilon, token_count(device));
}

void embed(rq_device *device, const rq_embedding *embedding) {
    embed(device->gpu, *embedding->tokens, device->architecture->embedding_scale,
          embedding->positions, device->state->sites, token_count(*device), device->work.stream);
    if (embedding->layer_table)
        embed_layer_inputs(*device, *embedding);
}

static delta_job describe(const rq_device &device, const rq_delta &weights, segment_rows segment) {
    const rq_delta_sizes &d = device.architecture->delta;
    const activations &work = device.work;
    delta_job job;
    job.key_heads = int(d.key_heads);
    job.value_heads = int(d.value_heads);
    job.key_dim = int(d.key_dim);
    job.value_dim = int(d.value_dim);
    job.tap_count = int(d.taps);
    job.channel_count = int(d.channels);
    job.sites = device.state->sites + segment.first;
    job.channels = segment.of(work.queries, d.channels);
    job.gates = segment.of(work.gates, d.value_heads * d.value_dim);
    job.rates = segment.of(work.rates, d.value_heads);
    job.strengths = segment.of(work.strengths, d.value_heads);
    job.taps = weights.taps;
    job.log_rate = weights.log_rate;
    job.step_bias = weights.step_bias;
    job.head_norm = weights.head_norm;
    job.epsilon = device.architecture->norm_epsilon;
    job.history = segment.cache.history + weights.layer * d.taps * d.channels;
    job.state =
        segment.cache.states + weights.layer * d.value_heads * d.value_dim * padded(job.key_dim);
    job.prefetches = device.gpu.prefetches;
    job.convolved = work.convolved;
    job.factors = work.factors;
    job.recalled = work.recalled;
    return job;
}

void delta(rq_device *device, const rq_delta *weights) {
    const activations &work = device->work;
    if (!project_stream(*device, "qkv", weights->norm,
                        {{weights->qkv, work.queries},
                         {weights->z, work.gates},
                         {weights->a, work.rates},
                         {weights->b, work.strengths}}))
        return;
    const destination out = inputs_at(*device, work.narrow);
    each_segment(*device, [&](segment_rows segment) {
        delta_net(device->gpu, describe(*device, *weights, segment), segment.count,
                  out.from_row(segment.first, weights->output.weight->cols));
    });
    end_block(*device, "output", work.narrow, weights->output, {});
}

void feed_forward(rq_device *device, const rq_feed_forward *weights) {
    if (!device->batch)
        expand_token(*device, "gate_up", weights->norm, weights->gate, weights->up);
    else if (begin_block(*device, weights->norm, {{weights->gate}, {weights->up}}))
        expand_batch(*device, *weights);
    else
        return;
    end_block(*device, "down", device->work.gate, weights->down, weights->post_norm);
}

void end_layer(rq_device *device, const rq_layer_end *weights) {
    const activations &work = device->work;
    if (weights->gate.weight &&
        project_stream(*device, "layer_gate", {}, {{weights->gate, work.queries}})) {
        gate_layer_input(device->gpu, layer_inputs_of(*device), int(weights->layer),
                         activation_of(*device), work.queries, token_count(*device),
                         inputs_at(*device, work.gate));
        end_block(*device, "layer_output", work.gate, weights->output, weights->post_norm);
    }
    scale_rows(device->gpu, work.stream, weights->scale, token_count(*device),
               int(device->architecture->hidden));
}

} // namespace rq
