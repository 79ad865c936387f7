#include "runtime/host.h"

#include <string.h>

void rq_norm_row(const rq_architecture *a, float *to, const float *from, const rq_norm *norm) {
    const size_t size = a->hidden;
    if (!norm->weight) {
        memmove(to, from, size * sizeof(float));
        return;
    }
    if (a->norm_type == RQ_RMS_NORM) {
        rq_rms_norm(to, from, norm->weight, size, a->norm_epsilon);
        return;
    }
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (size_t i = 0; i < size; i++)
        sum += from[i];
    const float mean = (float)(sum / (double)size);
    for (size_t i = 0; i < size; i++)
        to[i] = from[i] - mean;
    rq_rms_norm(to, to, norm->weight, size, a->norm_epsilon);
    rq_add_scaled(to, norm->bias, 1, size);
}

void rq_take_stream(const rq_architecture *a, const rq_batch *batch, float *stream,
                    float *carried) {
    for (size_t t = 0; batch->stream && t < batch->count; t++) {
        const float *row = batch->stream + t * rq_stream_width(a);
        memcpy(stream + t * a->hidden, row, a->hidden * sizeof(float));
        memcpy(carried + t * a->carried, row + a->hidden, a->carried * sizeof(float));
    }
}

void rq_give_stream(const rq_architecture *a, const rq_batch *batch, const float *stream,
                    const float *carried) {
    for (size_t t = 0; batch->stream && t < batch->count; t++) {
        float *row = batch->stream + t * rq_stream_width(a);
        memcpy(row, stream + t * a->hidden, a->hidden * sizeof(float));
        memcpy(row + a->hidden, carried + t * a->carried, a->carried * sizeof(float));
    }
}

void rq_mix_layer_inputs(const rq_architecture *a, const rq_embedding *embedding, float *inputs,
                         float *projected) {
    const size_t size = a->layer_input;
    const float epsilon = a->norm_epsilon * (float)a->hidden; /* in place of the division */
    for (size_t at = 0; at < a->layers * size; at += size)
        rq_rms_norm(projected + at, projected + at, embedding->layer_norm, size, epsilon);
    for (size_t i = 0; i < a->layers * size; i++)
        inputs[i] = (projected[i] + inputs[i] * sqrtf((float)size)) * (float)M_SQRT1_2;
}

void rq_gate_layer_input(const rq_architecture *a, const rq_layer_end *end, float *to,
                         const float *gates, const float *carried) {
    for (size_t i = 0; i < a->layer_input; i++)
        to[i] = rq_activate(a->activation, gates[i]) * carried[end->layer * a->layer_input + i];
}

void rq_find_sites(const rq_batch *batch, rq_token_site *sites) {
    for (size_t s = 0; s < batch->segment_count; s++)
        for (size_t t = 0; t < batch->segments[s].count; t++)
            *sites++ = (rq_token_site){batch->segments[s].cache, batch->segments[s].position + t};
}

bool rq_show(const rq_batch *batch, bool *ended, const rq_projection *projection) {
    if (!*ended && batch->watch)
        *ended = !batch->watch(batch->watch_context, projection);
    return !*ended;
}

void rq_delta_unit(const rq_delta_sizes *sizes, float *channels, size_t head) {
    float *x = channels + head * sizes->key_dim;
    const float length = head < sizes->key_heads ? 1 / sqrtf((float)sizes->key_dim) : 1;
    const float scale = length / sqrtf(rq_sum_of_squares(x, sizes->key_dim) + 1e-6f);
    for (size_t i = 0; i < sizes->key_dim; i++)
        x[i] *= scale;
}

float rq_delta_decay(const rq_delta *weights, size_t head, float a) {
    const float x = a + weights->step_bias[head];
    return expf(-expf(weights->log_rate[head]) * (x > 20 ? x : log1pf(expf(x))));
}
