/* The gated delta net. Channels, and then heads, are independent, so each task takes one through
 * the whole batch with its state in the cache. */
#include <string.h>

#include "runtime/cpu/device.h"

static void convolve_block(void *context, size_t block) {
    const rq_device *device = ((const rq_cpu_block *)context)->device;
    const rq_delta *weights = ((const rq_cpu_block *)context)->weights;
    const rq_delta_sizes *d = &device->architecture->delta;
    const rq_cpu_delta_buffers *delta = &device->delta;
    const size_t first = block * RQ_BLOCK, size = rq_min(RQ_BLOCK, d->channels - first);
    const size_t ring = (weights->layer * rq_ceil_div(d->channels, RQ_BLOCK) + block) * d->taps;

    /* The history is a ring, in which position p has the place p mod taps. */
    for (size_t t = 0; t < device->batch->count; t++) {
        const rq_token_site site = device->sites[t];
        float(*history)[RQ_BLOCK] = (float(*)[RQ_BLOCK])site.cache->history + ring;
        if (!site.position)
            memset(history, 0, d->taps * sizeof *history);
        float *channels = delta->channels + t * d->channels + first;
        size_t place = site.position % d->taps;
        memcpy(history[place], channels, size * sizeof(float));
        float sums[RQ_BLOCK] = {0};
        for (size_t tap = 0; tap < d->taps; tap++) {
            place = place + 1 == d->taps ? 0 : place + 1;
            for (size_t c = 0; c < size; c++)
                sums[c] += weights->taps[tap * d->channels + first + c] * history[place][c];
        }
        device->kernels->activate(RQ_SILU, sums, sums, NULL);
        memcpy(channels, sums, size * sizeof(float));
    }
}

static void scale_heads(void *context, size_t token) {
    const rq_device *device = context;
    const rq_delta_sizes *d = &device->architecture->delta;
    for (size_t head = 0; head < 2 * d->key_heads; head++)
        rq_delta_unit(d, device->delta.channels + token * d->channels, head);
}

static void run_head(void *context, size_t head) {
    const rq_device *device = ((const rq_cpu_block *)context)->device;
    const rq_delta *weights = ((const rq_cpu_block *)context)->weights;
    const rq_delta_sizes *d = &device->architecture->delta;
    const rq_cpu_delta_buffers *delta = &device->delta;
    const size_t size = d->value_dim, width = rq_round_up(size, RQ_PANEL);
    const size_t state_size = width * d->key_dim;

    float values[RQ_MAX_HEAD_DIM] = {0}, gates[RQ_MAX_HEAD_DIM] = {0};
    for (size_t t = 0; t < device->batch->count; t++) {
        const rq_token_site site = device->sites[t];
        float *state = site.cache->states + (weights->layer * d->value_heads + head) * state_size;
        if (!site.position)
            memset(state, 0, state_size * sizeof(float));
        const size_t at = t * d->value_heads + head;
        const float *channels = delta->channels + t * d->channels;
        const float *query = channels + head / (d->value_heads / d->key_heads) * d->key_dim;
        const rq_delta_step step = {query, query + d->key_heads * d->key_dim, d->key_dim,
                                    rq_delta_decay(weights, head, delta->rates[at]),
                                    rq_sigmoid(delta->strengths[at])};
        memcpy(values, channels + 2 * d->key_heads * d->key_dim + head * size,
               size * sizeof(float));
        memcpy(gates, delta->gates + at * size, size * sizeof(float));
        for (size_t first = 0; first < width; first += RQ_PANEL)
            device->kernels->delta(&step, state + first * d->key_dim, values + first);
        rq_rms_norm(values, values, weights->head_norm, size, device->architecture->norm_epsilon);
        for (size_t first = 0; first < width; first += RQ_BLOCK)
            device->kernels->activate(RQ_SILU, values + first, gates + first, values + first);
        memcpy(rq_inputs_from(delta->mixed, t, 1).values + head * size, values,
               size * sizeof(float));
    }
}

void rq_cpu_delta(rq_device *device, const rq_delta *weights) {
    const rq_delta_sizes *d = &device->architecture->delta;
    const rq_cpu_delta_buffers *delta = &device->delta;
    rq_cpu_block block = {device, weights};
    const rq_cpu_target targets[] = {{weights->qkv, .outputs = delta->channels},
                                     {weights->z, .outputs = delta->gates},
                                     {weights->a, .outputs = delta->rates},
                                     {weights->b, .outputs = delta->strengths}};
    if (!rq_cpu_begin_block(device, &weights->norm, rq_delta_readers(weights)))
        return;
    rq_cpu_apply(device, targets, RQ_COUNT(targets), rq_cpu_batch_of(device, device->normed));
    rq_parallel_each(rq_ceil_div(d->channels, RQ_BLOCK), convolve_block, &block);
    rq_parallel_each(device->batch->count, scale_heads, device);
    rq_parallel_each(d->value_heads, run_head, &block);
    rq_cpu_end_block(device, &weights->output, rq_cpu_batch_of(device, delta->mixed), NULL);
}
