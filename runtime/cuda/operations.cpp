/* The operations of the forward pass. A dense layer is five kernels for one token, which is
 * recorded as a graph. For a batch, products go through cuBLAS and the steps between them are not
 * fused. */
#include <algorithm>

#include "runtime/cuda/linear.h"

namespace rq {

void embed(rq_device *device, const rq_embedding *embedding) {
    const rq_matrix *table = embedding->tokens;
    embed(device->gpu, *table, &device->exchange->batch, token_count(*device), device->work.stream);
}

/* Head norms, rope and the cache need whole heads, so they are left to the attention kernels. */
void project(rq_device *device, const rq_attention *attention) {
    const activations &work = device->work;
    project_stream(*device, "qkv", attention->norm.weight,
                   {{attention->query, work.queries},
                    {attention->key, work.keys},
                    {attention->value, work.values}});
}

static attention_job describe(const rq_device &device, const rq_attention &attention) {
    const rq_architecture &a = *device.architecture;
    const size_t cache_values = a.kv_heads * device.context * rq_gpu_head_width(a.head_dim);
    attention_job job;
    job.heads = int(a.heads);
    job.kv_heads = int(a.kv_heads);
    job.head_dim = int(a.head_dim);
    job.rotary_dim = int(a.ropes[0].dim);
    job.query_stride = int(rq_query_stride(&a));
    job.context = int(device.context);
    job.batch = &device.exchange->batch;
    job.queries = device.work.queries;
    job.keys = device.work.keys;
    job.values = device.work.values;
    job.query_norm = attention.query_norm;
    job.key_norm = attention.key_norm;
    job.epsilon = a.norm_epsilon;
    job.turns = device.turns;
    job.key_cache = device.cache + attention.layer * 2 * cache_values;
    job.value_cache = job.key_cache + cache_values;
    job.bounds = device.bounds + attention.layer;
    job.prefetches = device.gpu.prefetches;
    return job;
}

void attend(rq_device *device, const rq_attention *attention) {
    const activations &work = device->work;
    const attention_job job = describe(*device, *attention);
    if (attention->layer == device->bounded_layers) {
        const auto product = [](rq_linear linear) {
            return matvec_job::product{*linear.weight, linear.bias};
        };
        bound_heads(device->gpu, job, attention->norm.weight,
                    {product(attention->query), product(attention->key), product(attention->value)},
                    device->architecture->ropes[0].gain);
        device->bounded_layers++;
    }
    if (device->batch) {
        attend_batch(device->gpu, job, token_count(*device), work.turned, work.narrow);
        project_batch(*device, work.narrow, attention->output, work.stream, true);
    } else {
        attend_token(device->gpu, job, device->splits, work.inner);
        project_token(*device, "output", work.inner, nullptr, matvec_job::add,
                      {{attention->output, work.stream}});
    }
}

static delta_job describe(const rq_device &device, const rq_delta &weights) {
    const rq_delta_sizes &d = device.architecture->delta;
    const activations &work = device.work;
    delta_job job;
    job.key_heads = int(d.key_heads);
    job.value_heads = int(d.value_heads);
    job.key_dim = int(d.key_dim);
    job.value_dim = int(d.value_dim);
    job.tap_count = int(d.taps);
    job.channel_count = int(d.channels);
    job.batch = &device.exchange->batch;
    job.channels = work.queries;
    job.gates = work.gates;
    job.rates = work.rates;
    job.strengths = work.strengths;
    job.taps = weights.taps;
    job.log_rate = weights.log_rate;
    job.step_bias = weights.step_bias;
    job.head_norm = weights.head_norm;
    job.epsilon = device.architecture->norm_epsilon;
    job.history = device.history + weights.layer * d.taps * d.channels;
    job.state = device.states + weights.layer * d.value_heads * d.value_dim * padded(job.key_dim);
    job.prefetches = device.gpu.prefetches;
    job.convolved = work.convolved;
    job.factors = work.factors;
    job.recalled = work.recalled;
    return job;
}

void delta(rq_device *device, const rq_delta *weights) {
    const activations &work = device->work;
    const delta_job job = describe(*device, *weights);
    project_stream(*device, "qkv", weights->norm.weight,
                   {{weights->qkv, work.queries},
                    {weights->z, work.gates},
                    {weights->a, work.rates},
                    {weights->b, work.strengths}});
    if (device->batch) {
        delta_net(device->gpu, job, token_count(*device), work.narrow);
        project_batch(*device, work.narrow, weights->output, work.stream, true);
    } else {
        delta_net(device->gpu, job, 1, work.inner);
        project_token(*device, "output", work.inner, nullptr, matvec_job::add,
                      {{weights->output, work.stream}});
    }
}

void feed_forward(rq_device *device, const rq_feed_forward *weights) {
    const activations &work = device->work;
    if (device->batch) {
        normalize_batch(*device, weights->norm.weight);
        expand_batch(*device, *weights);
        project_batch(*device, work.gate, weights->down, work.stream, true);
    } else {
        expand_token(*device, "gate_up", weights->norm.weight, weights->gate, weights->up);
        project_token(*device, "down", work.inner, nullptr, matvec_job::add,
                      {{weights->down, work.stream}});
    }
}

/* Returns the last token's, which are still on the device. */
static const float *send_all_logits(rq_device &device, const float *norm, const matrix &head) {
    const activations &work = device.work;
    const size_t pitch = padded(head.rows), row_bytes = head.rows * sizeof(float);
    const int count = token_count(device);
    normalize_batch(device, norm);
    for (int first = 0; first < count; first += RQ_GPU_LOGIT_ROWS) {
        const int rows = std::min<int>(count - first, RQ_GPU_LOGIT_ROWS);
        device.gemm.multiply(device.gpu, head, work.narrow + first * padded(head.cols), rows,
                             work.logits, false);
        device.gpu.copy_rows(device.batch->logits + size_t(first) * head.rows, row_bytes,
                             work.logits, pitch * sizeof(float), row_bytes, rows);
    }
    return work.logits + (count - 1) % RQ_GPU_LOGIT_ROWS * pitch;
}

void predict(rq_device *device, const rq_norm *last, const rq_matrix *head) {
    const float *norm = last->weight;
    const rq_batch *batch = device->batch;
    const activations &work = device->work;
    const bool samples = !batch || batch->next;
    const float *logits = work.logits;
    if (batch && batch->logits)
        logits = send_all_logits(*device, norm, *head);
    else if (samples)
        project_token(*device, "head",
                      work.stream + (token_count(*device) - 1) * padded(head->cols), norm,
                      matvec_job::store, {{{head, nullptr}, work.logits}});
    if (samples)
        sample(device->gpu, logits, head->rows, &device->exchange->batch, &device->exchange->next);
}

} // namespace rq
