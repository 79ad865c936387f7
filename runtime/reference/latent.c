/* Takes latent attention's heads into the space of its cache, and out again. */
#include <string.h>

#include "runtime/heads.h"
#include "runtime/reference/device.h"
#include "runtime/rounding.h"

/* Each head's outputs from its own inputs, through its own rows. */
static void apply_by_head(const rq_matrix *matrix, size_t heads, rq_dense inputs, size_t input_at,
                          rq_dense outputs, size_t output_at) {
    const size_t rows = matrix->rows / heads, cols = matrix->cols, count = inputs.rows;
    for (size_t h = 0; h < heads; h++)
        rq_gemm(rq_dense_part(outputs, 0, h * outputs.cols / heads + output_at, count, rows), 1,
                rq_dense_part(inputs, 0, h * inputs.cols / heads + input_at, count, cols),
                rq_transposed(rq_dense_of(matrix->values + h * rows * cols, rows, cols)), false);
}

static bool project_queries(rq_device *device, const rq_attention *attention) {
    const size_t count = device->batch->count, rank = device->architecture->latent.query_rank;
    float *latents = device->latents;
    if (rank) {
        rq_reference_apply(device, &attention->latent.query_down, device->normed, count, latents,
                           false);
        for (float *row = latents; row < latents + count * rank; row += rank)
            rq_rms_norm(row, row, attention->latent.query_norm, rank, RQ_LATENT_EPSILON);
        const rq_projection shown = {{attention->query.weight}, latents, count, .stride = rank};
        if (!rq_show(device->batch, &device->ended, &shown))
            return false;
    }
    rq_reference_apply(device, &attention->query, rank ? latents : device->normed, count,
                       device->plain_heads, false);
    return true;
}

/* They are the inputs of the projection that makes keys and values. */
static void round_latents(const rq_device *device, const rq_rounding *rounding) {
    const rq_architecture *a = device->architecture;
    for (size_t t = 0; rounding && rounding->inputs && t < device->batch->count; t++) {
        float *latent = device->keys + t * a->head_dim + a->latent.rope_dim;
        rq_round_inputs(rounding, 0, latent, latent, a->latent.rank);
    }
}

bool rq_reference_enter_latent(rq_device *device, const rq_attention *attention) {
    const rq_architecture *a = device->architecture;
    const rq_latent_sizes *l = &a->latent;
    const size_t count = device->batch->count, dim = a->head_dim;
    const size_t query_dim = l->plain_dim + l->rope_dim;
    if (!project_queries(device, attention))
        return false;
    rq_reference_apply(device, &attention->key, device->normed, count, device->latents, false);
    for (size_t t = 0; t < count; t++)
        rq_latent_key(l, &attention->latent, device->keys + t * dim, device->latents + t * dim);
    const rq_projection shown = {
        {attention->latent.value_down}, device->keys + l->rope_dim, count, .stride = dim};
    if (!rq_show(device->batch, &device->ended, &shown))
        return false;
    round_latents(device, attention->latent.value_down->rounding);

    for (size_t h = 0; h < count * a->heads; h++)
        memcpy(device->queries + h * dim, device->plain_heads + h * query_dim + l->plain_dim,
               l->rope_dim * sizeof(float));
    apply_by_head(attention->latent.query_up, a->heads,
                  rq_dense_of(device->plain_heads, count, a->heads * query_dim), 0,
                  rq_dense_of(device->queries, count, a->heads * dim), l->rope_dim);
    return true;
}

const float *rq_reference_leave_latent(rq_device *device, const rq_attention *attention) {
    const rq_architecture *a = device->architecture;
    const size_t count = device->batch->count;
    apply_by_head(attention->latent.value_down, a->heads,
                  rq_dense_of(device->mixed, count, a->heads * a->head_dim), a->latent.rope_dim,
                  rq_dense_of(device->plain_heads, count, a->heads * a->latent.value_dim), 0);
    return device->plain_heads;
}
