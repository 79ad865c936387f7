/* Causal attention over each sequence's cache. */
#include <string.h>

#include "model/rope.h"
#include "quant/stats.h"
#include "runtime/reference/device.h"

static float *cached(const rq_device *device, float *cache, size_t layer, size_t position) {
    const rq_architecture *a = device->architecture;
    return cache + (layer * device->context + position) * a->kv_heads * a->head_dim;
}

struct attending {
    const rq_device *device;
    const rq_attention *attention;
    const rq_segment *segment;
    size_t first, tiles; /* the segment's first token in the batch; tiles of each head's queries */
};

static void norm_and_turn(const rq_architecture *a, float *head, const float *norm,
                          const rq_rope *rope, const float *turns) {
    if (norm)
        rq_rms_norm(head, head, norm, a->head_dim, a->norm_epsilon);
    rq_rope_apply(rope, head, turns);
}

static void turn_and_remember(void *context, size_t token) {
    const rq_device *device = ((const struct attending *)context)->device;
    const rq_attention *attention = ((const struct attending *)context)->attention;
    const rq_architecture *a = device->architecture;
    const rq_rope *rope = &a->ropes[attention->rope];
    const rq_token_site site = device->sites[token];
    const size_t width = a->kv_heads * a->head_dim;
    float turns[RQ_MAX_HEAD_DIM], *keys = device->keys + token * width;
    rq_rope_turns(rope, site.position, turns);
    for (size_t h = 0; h < a->heads; h++)
        norm_and_turn(a, device->queries + (token * a->heads + h) * rq_query_stride(a),
                      attention->query_norm, rope, turns);
    for (size_t h = 0; h < a->kv_heads; h++)
        norm_and_turn(a, keys + h * a->head_dim, attention->key_norm, rope, turns);
    rq_round_for_cache(attention->key.weight->rounding, keys, width);
    rq_round_for_cache(attention->value.weight->rounding, device->values + token * width, width);
    memcpy(cached(device, site.cache->keys, attention->layer, site.position), keys,
           width * sizeof(float));
    memcpy(cached(device, site.cache->values, attention->layer, site.position),
           device->values + token * width, width * sizeof(float));
}

void rq_reference_project(rq_device *device, const rq_attention *attention) {
    const size_t count = device->batch->count;
    if (!rq_reference_begin_block(device, &attention->norm, rq_attention_readers(attention)))
        return;
    rq_reference_apply(device, &attention->query, device->normed, count, device->queries, false);
    rq_reference_apply(device, &attention->key, device->normed, count, device->keys, false);
    rq_reference_apply(device, &attention->value, device->normed, count, device->values, false);
    rq_parallel_each(count, turn_and_remember, &(struct attending){device, .attention = attention});
    const rq_batch *batch = device->batch;
    const size_t cached_values =
        count * device->architecture->kv_heads * device->architecture->head_dim;
    if (batch->key_peak) {
        *batch->key_peak =
            fmaxf(*batch->key_peak, rq_peak(device->keys, cached_values, rq_isa_best()));
        *batch->value_peak =
            fmaxf(*batch->value_peak, rq_peak(device->values, cached_values, rq_isa_best()));
    }
}

/* Over the scores from `first` to before `end`; the rest become zero. */
static void softmax(float *scores, size_t count, size_t first, size_t end, float cap) {
    float largest = -INFINITY;
    double total = 0;
    for (size_t i = first; i < end; i++) {
        scores[i] = rq_capped(scores[i], cap);
        largest = scores[i] > largest ? scores[i] : largest;
    }
    for (size_t i = first; i < end; i++)
        total += scores[i] = expf(scores[i] - largest);
    for (size_t i = 0; i < count; i++)
        scores[i] = i >= first && i < end ? scores[i] / (float)total : 0;
}

static void attend_tile(void *context, size_t index) {
    const struct attending *work = context;
    const rq_device *device = work->device;
    const rq_architecture *a = device->architecture;
    const rq_segment *segment = work->segment;
    const size_t size = a->head_dim, stride = rq_query_stride(a), tokens = device->batch->count;
    const size_t head = index / work->tiles, shared = head / (a->heads / a->kv_heads) * size;
    const size_t done = index % work->tiles * RQ_REFERENCE_TILE, first = work->first + done;
    const size_t count = rq_min(RQ_REFERENCE_TILE, segment->count - done);
    const size_t position = segment->position + done, end = position + count;
    const size_t layer = work->attention->layer, width = a->kv_heads * size;

    const rq_dense queries = rq_dense_of(device->queries, tokens, a->heads * stride);
    const rq_dense keys = rq_dense_of(cached(device, segment->cache->keys, layer, 0), end, width);
    const rq_dense values =
        rq_dense_of(cached(device, segment->cache->values, layer, 0), end, width);
    const rq_dense mixed = rq_dense_of(device->mixed, tokens, a->heads * size);
    const size_t room = rq_min(device->context, RQ_REFERENCE_TILE) * device->context;
    const rq_dense scores = rq_dense_of(device->scores + rq_thread_index() * room, count, end);

    rq_gemm(scores, a->attention_scale, rq_dense_part(queries, first, head * stride, count, size),
            rq_transposed(rq_dense_part(keys, 0, shared, end, size)), false);
    for (size_t t = 0; t < count; t++)
        softmax(scores.values + t * end, end,
                rq_first_visible(work->attention->window, position + t), position + t + 1,
                a->attention_cap);
    rq_gemm(rq_dense_part(mixed, first, head * size, count, size), 1, scores,
            rq_dense_part(values, 0, shared, end, size), false);
}

void rq_reference_attend(rq_device *device, const rq_attention *attention) {
    const rq_architecture *a = device->architecture;
    const rq_batch *batch = device->batch;
    const size_t size = a->head_dim, stride = rq_query_stride(a);
    if (device->ended)
        return;
    struct attending work = {device, attention, .segment = batch->segments};
    for (; work.first < batch->count; work.first += work.segment++->count) {
        work.tiles = rq_ceil_div(work.segment->count, RQ_REFERENCE_TILE);
        rq_parallel_each(a->heads * work.tiles, attend_tile, &work);
    }
    for (size_t h = 0; a->gated_attention && h < batch->count * a->heads; h++)
        for (size_t i = 0; i < size; i++)
            device->mixed[h * size + i] *= rq_sigmoid(device->queries[h * stride + size + i]);
    rq_reference_end_block(device, &attention->output, device->mixed, &attention->post_norm);
}
