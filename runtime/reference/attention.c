/* Causal attention over each sequence's cache. */
#include <string.h>

#include "model/rope.h"
#include "quant/stats.h"
#include "runtime/heads.h"
#include "runtime/reference/device.h"

struct attending {
    const rq_device *device;
    const rq_attention *attention;
    const rq_segment *segment;
    size_t first, tiles; /* the segment's first token in the batch; tiles of each head's queries */
};

static void round_heads(float *heads, rq_heads kv) {
    for (float *head = heads; head < heads + kv.count * kv.dim; head += kv.dim) {
        int8_t codes[RQ_MAX_HEAD_DIM];
        const float scale = rq_round_head(codes, head, kv.dim);
        for (size_t i = 0; i < kv.dim; i++)
            head[i] = (float)codes[i] * scale;
    }
}

static void turn_and_remember(void *context, size_t token) {
    const rq_device *device = ((const struct attending *)context)->device;
    const rq_attention *attention = ((const struct attending *)context)->attention;
    const rq_architecture *a = device->architecture;
    const rq_token_site site = device->sites[token];
    const rq_heads kv = attention->kv;
    const size_t width = kv.count * kv.dim, stride = rq_query_stride(a, kv.dim);
    float turns[RQ_MAX_HEAD_DIM], *queries = device->queries + token * a->heads * stride;
    float *keys = device->keys + token * width, *values = device->values + token * width;
    rq_rope_turns(&a->ropes[attention->rope], site.position, turns);
    if (a->whole_norms)
        rq_norm_whole(a, attention, queries, keys);
    for (size_t h = 0; h < a->heads; h++)
        rq_finish_query(a, attention, turns, queries + h * stride);
    if (!rq_fills_cache(attention))
        return;
    for (size_t h = 0; h < kv.count; h++)
        rq_finish_key(a, attention, turns, h, keys + h * kv.dim, values + h * kv.dim,
                      device->carried + token * a->carried);
    if (a->int8_cache) {
        round_heads(keys, kv);
        round_heads(values, kv);
    } else if (attention->value.weight) {
        rq_round_for_cache(attention->key.weight->rounding, keys, width);
        rq_round_for_cache(attention->value.weight->rounding, values, width);
    }
    const size_t at = site.position * width;
    memcpy(site.cache->keys[attention->layer] + at, keys, width * sizeof(float));
    memcpy(site.cache->values[attention->layer] + at, values, width * sizeof(float));
}

static void project_heads(rq_device *device, const rq_attention *attention) {
    const rq_linear *linears[] = {&attention->query, &attention->key, &attention->value};
    float *outputs[] = {device->queries, device->keys, device->values};
    for (size_t i = 0; i < RQ_COUNT(linears) && linears[i]->weight; i++)
        rq_reference_apply(device, linears[i], device->normed, device->batch->count, outputs[i],
                           false);
}

static void raise_peak(float *peak, const float *values, size_t count) {
    if (peak)
        *peak = fmaxf(*peak, rq_peak(values, count, rq_isa_best()));
}

void rq_reference_project(rq_device *device, const rq_attention *attention) {
    const rq_batch *batch = device->batch;
    if (!rq_reference_begin_block(device, &attention->norm, rq_attention_readers(attention)))
        return;
    if (!device->architecture->latent.rank)
        project_heads(device, attention);
    else if (!rq_reference_enter_latent(device, attention))
        return;
    rq_parallel_each(batch->count, turn_and_remember,
                     &(struct attending){device, .attention = attention});
    const size_t cached = batch->count * attention->kv.count * attention->kv.dim;
    raise_peak(batch->key_peak, device->keys, cached);
    raise_peak(batch->value_peak, device->values, cached);
}

/* Over the scores from `first` to before `end`; the rest become zero. */
static void softmax(const struct attending *work, size_t head, float *scores, size_t count,
                    size_t first, size_t end) {
    const float cap = work->device->architecture->attention_cap;
    float largest = -INFINITY;
    for (size_t i = first; i < end; i++) {
        scores[i] = rq_capped(scores[i], cap);
        largest = scores[i] > largest ? scores[i] : largest;
    }
    double total = rq_sunk(work->attention, head, largest);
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
    const rq_heads kv = work->attention->kv;
    const size_t size = kv.dim, stride = rq_query_stride(a, size), tokens = device->batch->count;
    const size_t head = index / work->tiles, shared = head / (a->heads / kv.count) * size;
    const size_t done = index % work->tiles * RQ_REFERENCE_TILE, first = work->first + done;
    const size_t count = rq_min(RQ_REFERENCE_TILE, segment->count - done);
    const size_t position = segment->position + done, end = position + count;
    const size_t layer = work->attention->layer, width = kv.count * size;

    const rq_dense queries = rq_dense_of(device->queries, tokens, a->heads * stride);
    const rq_dense keys = rq_dense_of(segment->cache->keys[layer], end, width);
    const rq_dense values = rq_dense_of(segment->cache->values[layer], end, width);
    const rq_dense mixed = rq_dense_of(device->mixed, tokens, a->heads * size);
    const size_t room = rq_min(device->context, RQ_REFERENCE_TILE) * device->context;
    const rq_dense scores = rq_dense_of(device->scores + rq_thread_index() * room, count, end);

    rq_gemm(scores, a->attention_scale, rq_dense_part(queries, first, head * stride, count, size),
            rq_transposed(rq_dense_part(keys, 0, shared, end, size)), false);
    for (size_t t = 0; t < count; t++)
        softmax(work, head, scores.values + t * end, end,
                rq_first_visible(work->attention->window, position + t), position + t + 1);
    rq_gemm(rq_dense_part(mixed, first, head * size, count, size), 1, scores,
            rq_dense_part(values, 0, shared, end, size), false);
}

void rq_reference_attend(rq_device *device, const rq_attention *attention) {
    const rq_architecture *a = device->architecture;
    const rq_batch *batch = device->batch;
    const size_t size = attention->kv.dim, stride = rq_query_stride(a, size);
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
    const float *mixed =
        a->latent.rank ? rq_reference_leave_latent(device, attention) : device->mixed;
    rq_reference_end_block(device, &attention->output, mixed, &attention->post_norm);
}
