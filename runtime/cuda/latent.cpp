#include "runtime/cuda/latent.h"

namespace rq {

/* The queries go to `plain_heads`, and the key's projection to `values`. */
static bool project_latents(rq_device &device, const rq_attention &attention) {
    const activations &work = device.work;
    const rq_latent &latent = attention.latent;
    const projection key = {attention.key, work.values};
    if (!latent.query_down.weight)
        return project_stream(device, "qkv", attention.norm,
                              {{attention.query, work.plain_heads}, key});
    if (!project_stream(device, "qkv", attention.norm,
                        {{latent.query_down, work.query_latents}, key}))
        return false;
    normalize(device.gpu, work.query_latents, {latent.query_norm}, RQ_LATENT_EPSILON,
              token_count(device), latent.query_down.weight->rows, inputs_at(device, work.narrow));
    return project_inputs(device, "query_up", work.narrow, {attention.query, work.plain_heads});
}

void enter_latent(rq_device &device, const rq_attention &attention) {
    const rq_latent_sizes &l = device.architecture->latent;
    const activations &work = device.work;
    const int heads = int(device.architecture->heads), dim = int(attention.kv.dim);
    if (!project_latents(device, attention))
        return;
    arrange_latent(device.gpu,
                   {heads, int(l.rank), int(l.plain_dim), int(l.rope_dim), work.plain_heads,
                    work.values, attention.latent.norm, work.queries, work.keys},
                   token_count(device));
    if (device.batch && !show_latents(device, *attention.latent.value_down))
        return;
    multiply_heads(device.gpu, *attention.latent.query_up, heads, token_count(device),
                   work.plain_heads, {int(l.plain_dim + l.rope_dim), 0}, {work.queries, nullptr},
                   {dim, int(l.rope_dim)});
}

void leave_latent(rq_device &device, const rq_attention &attention) {
    const rq_latent_sizes &l = device.architecture->latent;
    multiply_heads(device.gpu, *attention.latent.value_down, int(device.architecture->heads),
                   token_count(device), device.work.queries,
                   {int(attention.kv.dim), int(l.rope_dim)}, inputs_at(device, device.work.narrow),
                   {int(l.value_dim), 0});
}

} // namespace rq
