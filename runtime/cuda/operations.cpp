/* The embedding and the dense blocks. A layer is five kernels for one token, which is recorded as a
 * graph. For a batch, products go through cuBLAS and the steps between them are not fused. Only
 * what touches a cache is launched for each segment. */
#include "runtime/cuda/linear.h"

namespace rq {

/* A segment's cache, and which rows of the batch it has. */
struct segment_rows {
    const rq_cache &cache;
    int first, count;

    const float *of(const float *rows, size_t cols) const {
        return rows + first * padded(int(cols));
    }
};

template <class Visitor> static void each_segment(const rq_device &device, Visitor visit) {
    if (!device.batch)
        return visit(segment_rows{*device.lone, 0, 1});
    int first = 0;
    for (const rq_segment *segment = device.batch->segments; first < token_count(device);
         first += int(segment++->count))
        if (segment->count)
            visit(segment_rows{*segment->cache, first, int(segment->count)});
}

void embed(rq_device *device, const rq_embedding *embedding) {
    embed(device->gpu, *embedding->tokens, device->architecture->embedding_scale,
          embedding->positions, device->state->sites, token_count(*device), device->work.stream);
}

/* Head norms, rope and the cache need whole heads, so they are left to the attention kernels. */
void project(rq_device *device, const rq_attention *attention) {
    const activations &work = device->work;
    project_stream(*device, "qkv", attention->norm,
                   {{attention->query, work.queries},
                    {attention->key, work.keys},
                    {attention->value, work.values}});
}

static attention_job describe(const rq_device &device, const rq_attention &attention,
                              segment_rows segment) {
    const rq_architecture &a = *device.architecture;
    const size_t cache_values = a.kv_heads * device.context * rq_gpu_head_width(a.head_dim);
    attention_job job;
    job.heads = int(a.heads);
    job.kv_heads = int(a.kv_heads);
    job.head_dim = int(a.head_dim);
    job.rotary_dim = int(a.ropes[attention.rope].dim);
    job.pair_step = a.ropes[attention.rope].adjacent ? 2 : 1;
    job.pair_gap = a.ropes[attention.rope].adjacent ? 1 : job.rotary_dim / 2;
    job.query_stride = int(rq_query_stride(&a, a.head_dim));
    job.context = int(device.context);
    job.window = attention.window ? int(rq_min(attention.window, device.context)) : job.context;
    job.scale = a.attention_scale;
    job.cap = a.attention_cap;
    job.sites = device.state->sites + segment.first;
    job.queries = segment.of(device.work.queries, a.heads * job.query_stride);
    job.keys = segment.of(device.work.keys, a.kv_heads * a.head_dim);
    job.values = segment.of(device.work.values, a.kv_heads * a.head_dim);
    job.query_norm = attention.query_norm;
    job.key_norm = attention.key_norm;
    job.epsilon = a.norm_epsilon;
    job.turns = device.turns[attention.rope];
    job.key_cache = segment.cache.heads + attention.layer * 2 * cache_values;
    job.value_cache = job.key_cache + cache_values;
    job.bounds = device.bounds + attention.layer;
    job.prefetches = device.gpu.prefetches;
    return job;
}

static void find_bounds(rq_device &device, const rq_attention &attention,
                        const attention_job &job) {
    if (device.bounded[attention.layer] == attention.key.weight)
        return;
    const auto product = [](rq_linear linear) {
        return matvec_job::product{*linear.weight, linear.bias};
    };
    const size_t scratch_bytes = device.gemm.scratch_values * sizeof(bf16),
                 row_bytes = padded(attention.key.weight->cols) * sizeof(float);
    bound_heads(device.gpu, job, attention.norm,
                {product(attention.query), product(attention.key), product(attention.value)},
                device.architecture->ropes[attention.rope].gain,
                reinterpret_cast<float *>(device.gemm.scratch), int(scratch_bytes / row_bytes));
    if (device.gpu.wants("bounds"))
        device.bounded[attention.layer] = attention.key.weight;
}

void attend(rq_device *device, const rq_attention *attention) {
    const activations &work = device->work;
    if (device->ended)
        return;
    each_segment(*device, [&](segment_rows segment) {
        const attention_job job = describe(*device, *attention, segment);
        const destination out =
            inputs_at(*device, work.narrow).from_row(segment.first, job.heads * job.head_dim);
        find_bounds(*device, *attention, job);
        if (segment.count == 1)
            attend_token(device->gpu, job, device->splits, out);
        else
            attend_batch(device->gpu, job, segment.count, work.turned, out);
    });
    end_block(*device, "output", work.narrow, attention->output, attention->post_norm);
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

} // namespace rq
