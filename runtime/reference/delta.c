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
    rq_rms_norm(result, result, weights->head_norm, size, device->architecture->norm_epsilon);
    for (size_t j = 0; j < size; j++)
        result[j] *= gate[j] * rq_sigmoid(gate[j]);
}

struct heads {
    const rq_device *device;
    const rq_delta *weights;
};

static void run_head(void *context, size_t head) {
    const struct heads *heads = context;
    const rq_device *device = heads->device;
    const rq_delta_sizes *d = &device->architecture->delta;
    const size_t size = d->key_dim * d->value_dim;
    for (size_t t = 0; t < device->batch->count; t++) {
        const rq_token_site site = device->sites[t];
        float *state = site.cache->states + (heads->weights->layer * d->value_heads + head) * size;
        if (!site.position)
            memset(state, 0, size * sizeof(float));
        step(device, heads->weights, t, head, state);
    }
}

void rq_reference_delta(rq_device *device, const rq_delta *weights) {
    const rq_delta_sizes *d = &device->architecture->delta;
    const size_t count = device->batch->count, history_size = d->taps * d->channels;
    if (!rq_reference_begin_block(device, &weights->norm, rq_delta_readers(weights)))
        return;
    rq_reference_apply(device, &weights->qkv, device->normed, count, device->channels, false);
    rq_reference_apply(device, &weights->z, device->normed, count, device->gates, false);
    rq_reference_apply(device, &weights->a, device->normed, count, device->rates, false);
    rq_reference_apply(device, &weights->b, device->normed, count, device->strengths, false);
    for (size_t t = 0; t < count; t++) {
        float *history = device->sites[t].cache->history + weights->layer * history_size;
        if (!device->sites[t].position)
            memset(history, 0, history_size * sizeof(float));
        convolve(d, weights->taps, history, device->channels + t * d->channels);
    }
    rq_parallel_each(d->value_heads, run_head, &(struct heads){device, weights});
    rq_reference_end_block(device, &weights->output, device->mixed, NULL);
}
