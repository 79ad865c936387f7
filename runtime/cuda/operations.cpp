/* The operations of the forward pass. A layer is five kernels for one token, which is recorded as
 * a graph. For a batch, products go through cuBLAS and the steps between them are not fused. */
#include <algorithm>
#include <initializer_list>

#include "runtime/cuda/device.h"

namespace rq {

static int token_count(const rq_device &device) {
    return device.batch ? int(device.batch->count) : 1;
}

struct projection {
    rq_linear linear;
    float *output;
};

/* Neighbours in one encoding share a launch. */
static void project_token(rq_device &device, const char *name, const float *input,
                          const float *norm, matvec_job::ending end,
                          std::initializer_list<projection> projections) {
    matvec_job job = {input, norm, device.architecture->norm_epsilon, end, 0, {}};
    for (const auto &[linear, output] : projections) {
        if (job.count && linear.weight->encoding != job.products[0].weights.encoding) {
            matvec(device.gpu, name, job);
            job.count = 0;
        }
        job.products[job.count++] = {*linear.weight, linear.bias, output};
    }
    matvec(device.gpu, name, job);
}

template <class T>
static void project_batch(rq_device &device, const bf16 *inputs, rq_linear linear, T *outputs,
                          bool adds = false) {
    device.gemm.multiply(device.gpu, *linear.weight, inputs, token_count(device), outputs, adds);
    if (linear.bias)
        add_bias(device.gpu, outputs, linear.bias, token_count(device), linear.weight->rows);
}

static void normalize_batch(rq_device &device, const float *norm) {
    const rq_architecture &a = *device.architecture;
    normalize(device.gpu, device.work.stream, norm, a.norm_epsilon, token_count(device),
              int(a.hidden), device.work.narrow);
}

void embed(rq_device *device, const rq_matrix *table) {
    embed(device->gpu, *table, &device->exchange->batch, token_count(*device), device->work.stream);
}

/* Head norms, rope and the cache need whole heads, so they are left to the attention kernels. */
void project(rq_device *device, const rq_attention *attention) {
    const activations &work = device->work;
    const std::initializer_list<projection> projections = {{attention->query, work.queries},
                                                           {attention->key, work.keys},
                                                           {attention->value, work.values}};
    if (!device->batch)
        return project_token(*device, "qkv", work.stream, attention->norm, matvec_job::store,
                             projections);
    normalize_batch(*device, attention->norm);
    for (const auto &[linear, output] : projections)
        project_batch(*device, work.narrow, linear, output);
}

static attention_job describe(const rq_device &device, const rq_attention &attention) {
    const rq_architecture &a = *device.architecture;
    const size_t cache_values = a.kv_heads * device.context * head_width(int(a.head_dim));
    attention_job job;
    job.heads = int(a.heads);
    job.kv_heads = int(a.kv_heads);
    job.head_dim = int(a.head_dim);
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
    return job;
}

void attend(rq_device *device, const rq_attention *attention) {
    const activations &work = device->work;
    const attention_job job = describe(*device, *attention);
    if (device->batch) {
        attend_batch(device->gpu, job, token_count(*device), work.turned, work.narrow);
        project_batch(*device, work.narrow, attention->output, work.stream, true);
    } else {
        attend_token(device->gpu, job, device->splits, work.inner);
        project_token(*device, "output", work.inner, nullptr, matvec_job::add,
                      {{attention->output, work.stream}});
    }
}

static void feed_token(rq_device &device, const rq_feed_forward &weights) {
    const activations &work = device.work;
    const auto expand = [&](matvec_job::ending end, std::initializer_list<projection> projections) {
        project_token(device, "gate_up", work.stream, weights.norm, end, projections);
    };
    if (weights.gate.weight->encoding == weights.up.weight->encoding) {
        expand(matvec_job::gated_pair, {{weights.gate, work.inner}, {weights.up, work.inner}});
    } else {
        expand(matvec_job::store, {{weights.gate, work.inner}});
        expand(matvec_job::gate, {{weights.up, work.inner}});
    }
    project_token(device, "down", work.inner, nullptr, matvec_job::add,
                  {{weights.down, work.stream}});
}

void feed_forward(rq_device *device, const rq_feed_forward *weights) {
    if (!device->batch)
        return feed_token(*device, *weights);
    const activations &work = device->work;
    normalize_batch(*device, weights->norm);
    project_batch(*device, work.narrow, weights->gate, work.gate);
    project_batch(*device, work.narrow, weights->up, work.up);
    apply_gate(device->gpu, work.gate, work.up, token_count(*device), weights->gate.weight->rows);
    project_batch(*device, work.gate, weights->down, work.stream, true);
}

/* Returns the last token's, which are still on the device. */
static const float *send_all_logits(rq_device &device, const float *norm, const matrix &head) {
    const activations &work = device.work;
    const size_t pitch = padded(head.rows), row_bytes = head.rows * sizeof(float);
    const int count = token_count(device);
    normalize_batch(device, norm);
    for (int first = 0; first < count; first += work.logit_rows) {
        const int rows = std::min(count - first, work.logit_rows);
        device.gemm.multiply(device.gpu, head, work.narrow + first * padded(head.cols), rows,
                             work.logits, false);
        device.gpu.copy_rows(device.batch->logits + size_t(first) * head.rows, row_bytes,
                             work.logits, pitch * sizeof(float), row_bytes, rows);
    }
    return work.logits + (count - 1) % work.logit_rows * pitch;
}

void predict(rq_device *device, const float *norm, const rq_matrix *head) {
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
