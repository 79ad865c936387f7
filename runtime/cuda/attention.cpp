/* Attention, by the tuned kernels where the weights bound its heads, and else by the plain ones. */
#include "runtime/cuda/latent.h"
#include "runtime/cuda/segments.h"

namespace rq {

/* Head norms, rope and the cache need whole heads, so they are left to the attention kernels. */
void project(rq_device *device, const rq_attention *attention) {
    const rq_architecture &a = *device->architecture;
    const activations &work = device->work;
    if (a.latent.rank)
        return enter_latent(*device, *attention);
    const bool goes_on = project_stream(*device, "qkv", attention->norm,
                                        {{attention->query, work.queries},
                                         {attention->key, work.keys},
                                         {attention->value, work.values}});
    if (!goes_on || !a.whole_norms)
        return;
    normalize(device->gpu, work.queries, {attention->query_norm}, a.norm_epsilon,
              token_count(*device), attention->query.weight->rows, {work.queries, nullptr});
    normalize(device->gpu, work.keys, {attention->key_norm}, a.norm_epsilon, token_count(*device),
              attention->key.weight->rows, {work.keys, nullptr});
}

static attention_job describe(const rq_device &device, const rq_attention &attention,
                              segment_rows segment) {
    const rq_architecture &a = *device.architecture;
    const rq_heads kv = attention.kv;
    const rq_gpu_cache place = device.cache_places[attention.layer];
    attention_job job = {};
    job.heads = int(a.heads);
    job.kv_heads = int(kv.count);
    job.head_dim = int(kv.dim);
    job.rotary_dim = int(a.ropes[attention.rope].dim);
    job.pair_step = a.ropes[attention.rope].adjacent ? 2 : 1;
    job.pair_gap = a.ropes[attention.rope].adjacent ? 1 : job.rotary_dim / 2;
    job.query_stride = int(rq_query_stride(&a, kv.dim));
    job.context = int(device.context);
    job.window = attention.window ? int(rq_min(attention.window, device.context)) : job.context;
    job.scale = a.attention_scale;
    job.cap = a.attention_cap;
    job.sites = device.state->sites + segment.first;
    job.queries = segment.of(device.work.queries, a.heads * job.query_stride);
    if (attention.key.weight)
        job.keys = segment.of(device.work.keys, kv.count * kv.dim);
    job.values =
        attention.value.weight ? segment.of(device.work.values, kv.count * kv.dim) : job.keys;
    if (!a.whole_norms) {
        job.query_norm = attention.query_norm;
        job.key_norm = attention.key_norm;
    }
    job.sinks = attention.sinks;
    job.epsilon = a.norm_epsilon;
    job.turns = device.turns[attention.rope];
    job.key_cache = segment.cache.heads + place.keys;
    job.value_cache = segment.cache.heads + place.values;
    job.bounds = device.bounds ? device.bounds + attention.layer : nullptr;
    job.int8_cache = a.int8_cache;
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

static void fill_cache(rq_device &device, const rq_attention &attention, const attention_job &job,
                       segment_rows segment) {
    const rq_architecture &a = *device.architecture;
    cache_source source = {nullptr, padded(int(a.carried)), a.value_norms};
    if (attention.carries)
        source.carried = segment.of(device.work.carried, a.carried) + attention.carried_at;
    if (job.keys || source.carried)
        fill_plain_cache(device.gpu, job, source, segment.count);
}

void attend(rq_device *device, const rq_attention *attention) {
    const activations &work = device->work;
    if (device->ended)
        return;
    const bool is_latent = device->architecture->latent.rank;
    const destination results =
        is_latent ? destination{work.queries, nullptr} : inputs_at(*device, work.narrow);
    each_segment(*device, [&](segment_rows segment) {
        const attention_job job = describe(*device, *attention, segment);
        const destination out = results.from_row(segment.first, job.heads * job.head_dim);
        if (!job.bounds) {
            fill_cache(*device, *attention, job, segment);
            return attend_plain(device->gpu, job, segment.count, device->splits, out);
        }
        find_bounds(*device, *attention, job);
        if (segment.count == 1)
            attend_token(device->gpu, job, device->splits, out);
        else
            attend_batch(device->gpu, job, segment.count, work.turned, out);
    });
    if (is_latent)
        leave_latent(*device, *attention);
    end_block(*device, "output", work.narrow, attention->output, attention->post_norm);
}

} // namespace rq
