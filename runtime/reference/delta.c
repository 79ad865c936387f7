/* The gated delta net, one token at a time. */
#include <string.h>

#include "runtime/reference/device.h"

static void convolve(const rq_delta_sizes *d, const float *taps, float *history, float *channels) {
    const size_t last = (d->taps - 1) * d->channels;
    memmove(history, history + d->channels, last * sizeof(float));
    memcpy(history + last, channels, d->channels * sizeof(float));
    for (size_t c = 0; c < d->channels; c++) {
        float sum = 0;
        for (size_t at = c; at <= last + c; at += d->channels)
            sum += taps[at] * history[at];
        channels[c] = sum * rq_sigmoid(sum);
    }
    for (size_t head = 0; head < 2 * d->key_heads; head++)
        rq_delta_unit(d, channels, head);
}

static void step(const rq_device *device, const rq_delta *weights, size_t token, size_t head,
                 float *state) {
    const rq_delta_sizes *d = &device->architecture->delta;
    const size_t size = d->value_dim, at = token * d->value_heads + head;
    const float *channels = device->channels + token * d->channels;
    const float *query = channels + head / (d->value_heads / d->key_heads) * d->key_dim;
    const float *key = query + d->key_heads * d->key_dim;
    const float *value = channels + 2 * d->key_heads * d->key_dim + head * size;
    const float decay = rq_delta_decay(weights, head, device->rates[at]);
    const float strength = rq_sigmoid(device->strengths[at]);

    float recalled[RQ_MAX_HEAD_DIM] = {0}, *result = device->mixed + at * size;
    for (size_t i = 0; i < d->key_dim; i++)
        for (size_t j = 0; j < size; j++)
            recalled[j] += (state[i * size + j] *= decay) * key[i];
    memset(result, 0, size * sizeof(float));
    for (size_t i = 0; i < d->key_dim; i++)
        for (size_t j = 0; j < size; j++) {
            state[i * size + j] += key[i] * strength * (value[j] - recalled[j]);
            result[j] += state[i * size + j] * query[i];
        }

    const float *gate = device->gates + at * size;
    rq_norm(result, result, weights->head_norm, size, device->architecture->norm_epsilon);
    for (size_t j = 0; j < size; j++)
        result[j] *= gate[j] * rq_sigmoid(gate[j]);
}

struct heads {
    const rq_device *device;
    const rq_delta *weights;
    float *states;
};

static void run_head(void *context, size_t head) {
    const struct heads *heads = context;
    const rq_delta_sizes *d = &heads->device->architecture->delta;
    for (size_t t = 0; t < heads->device->batch->count; t++)
        step(heads->device, heads->weights, t, head,
             heads->states + head * d->key_dim * d->value_dim);
}

void rq_reference_delta(rq_device *device, const rq_delta *weights) {
    const rq_delta_sizes *d = &device->architecture->delta;
    const size_t count = device->batch->count, state_size = d->key_dim * d->value_dim;
    float *history = device->history + weights->layer * d->taps * d->channels;
    float *states = device->states + weights->layer * d->value_heads * state_size;
    if (!device->batch->position) {
        memset(history, 0, d->taps * d->channels * sizeof(float));
        memset(states, 0, d->value_heads * state_size * sizeof(float));
    }
    rq_reference_norm(device, weights->norm);
    rq_reference_apply(device, &weights->qkv, device->normed, count, device->channels, false);
    rq_reference_apply(device, &weights->z, device->normed, count, device->gates, false);
    rq_reference_apply(device, &weights->a, device->normed, count, device->rates, false);
    rq_reference_apply(device, &weights->b, device->normed, count, device->strengths, false);
    for (size_t t = 0; t < count; t++)
        convolve(d, weights->taps, history, device->channels + t * d->channels);
    rq_parallel_each(d->value_heads, run_head, &(struct heads){device, weights, states});
    rq_reference_apply(device, &weights->output, device->mixed, count, device->stream, true);
}
