/* Takes latent attention's heads into the space of its cache, and out again. */
#include <string.h>

#include "runtime/cpu/device.h"
#include "runtime/heads.h"

/* The heads of each token, side by side. */
struct heads {
    float *first;
    size_t head_stride, token_stride;
};

/* Each head's outputs from its own inputs, through its own rows. */
struct by_head {
    const rq_device *device;
    const rq_matrix *matrix;
    rq_inputs gathered;
    struct heads from, to;
};

static void apply_head(void *context, size_t head) {
    const struct by_head *work = context;
    const rq_device *device = work->device;
    const rq_panels *panels = &work->matrix->panels;
    const size_t rows = panels->rows / device->architecture->heads, count = device->batch->count;
    const rq_inputs inputs =
        rq_inputs_from(work->gathered, rq_thread_index() * RQ_CPU_BATCH, count);
    const float *from = work->from.first + head * work->from.head_stride;
    for (size_t t = 0; t < count; t++) {
        const rq_inputs input = rq_inputs_from(inputs, t, 1);
        memcpy(input.values, from + t * work->from.token_stride, panels->cols * sizeof(float));
        rq_cpu_round_one(device, input);
    }
    rq_cpu_apply_rows(device, work->matrix, head * rows, rows, inputs,
                      work->to.first + head * work->to.head_stride, work->to.token_stride);
}

static void project(const rq_device *device, rq_linear linear, rq_inputs inputs, float *outputs) {
    rq_cpu_apply(device, &(rq_cpu_target){linear, .outputs = outputs}, 1,
                 rq_cpu_batch_of(device, inputs));
}

static bool project_queries(rq_device *device, const rq_attention *attention) {
    const rq_cpu_latent_buffers *buffers = &device->latent;
    const size_t rank = device->architecture->latent.query_rank;
    const rq_inputs latents = rq_cpu_batch_of(device, buffers->queries);
    if (rank) {
        project(device, attention->latent.query_down, device->normed, buffers->projected);
        for (size_t t = 0; t < latents.count; t++)
            rq_rms_norm(rq_inputs_from(latents, t, 1).values, buffers->projected + t * rank,
                        attention->latent.query_norm, rank, RQ_LATENT_EPSILON);
        if (!rq_cpu_show(device, (rq_projection){.readers = {attention->query.weight}}, latents))
            return false;
        rq_cpu_round(device, latents);
    }
    project(device, attention->query, rank ? latents : device->normed, buffers->heads);
    return true;
}

bool rq_cpu_enter_latent(rq_device *device, const rq_attention *attention) {
    const rq_architecture *a = device->architecture;
    const rq_latent_sizes *l = &a->latent;
    const rq_cpu_latent_buffers *buffers = &device->latent;
    const size_t count = device->batch->count, dim = a->head_dim;
    const size_t query_dim = l->plain_dim + l->rope_dim;
    if (!project_queries(device, attention))
        return false;
    project(device, attention->key, device->normed, buffers->projected);
    for (size_t t = 0; t < count; t++)
        rq_latent_key(l, &attention->latent, device->keys + t * dim, buffers->projected + t * dim);
    const rq_projection shown = {
        {attention->latent.value_down}, device->keys + l->rope_dim, count, .stride = dim};
    if (!rq_show(device->batch, &device->ended, &shown))
        return false;

    for (size_t h = 0; h < count * a->heads; h++)
        memcpy(device->queries + h * dim, buffers->heads + h * query_dim + l->plain_dim,
               l->rope_dim * sizeof(float));
    struct by_head work = {device,
                           attention->latent.query_up,
                           buffers->plain_head,
                           {buffers->heads, query_dim, a->heads * query_dim},
                           {device->queries + l->rope_dim, dim, a->heads * dim}};
    rq_parallel_each(a->heads, apply_head, &work);
    return true;
}

rq_inputs rq_cpu_leave_latent(rq_device *device, const rq_attention *attention) {
    const rq_architecture *a = device->architecture;
    const rq_inputs mixed = device->mixed, results = device->latent.results;
    struct by_head work = {
        device,
        attention->latent.value_down,
        device->latent.latent_head,
        {mixed.values + a->latent.rope_dim, a->head_dim, mixed.stride * RQ_BLOCK},
        {results.values, a->latent.value_dim, results.stride * RQ_BLOCK}};
    rq_parallel_each(a->heads, apply_head, &work);
    return rq_cpu_batch_of(device, results);
}
