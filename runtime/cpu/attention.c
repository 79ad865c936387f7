/* Attention over a cache of panels. */
#include <string.h>

#include "runtime/cpu/device.h"
#include "runtime/heads.h"

static rq_head_cache cache_of(rq_head_cache cache, size_t kv_head) {
    cache.panels.data += kv_head * cache.panels.count * cache.panels.panel_bytes;
    cache.scales += kv_head * cache.positions;
    return cache;
}

static const float *turns_of(const rq_device *device, const rq_attention *attention, size_t token) {
    return device->turns[attention->rope] +
           token * device->architecture->ropes[attention->rope].dim;
}

static float narrow(const rq_device *device, uint16_t *halves, const float *head, size_t size) {
    const size_t blocks = rq_ceil_div(size, RQ_BLOCK);
    float padded[RQ_MAX_HEAD_DIM];
    memset(padded + (blocks - 1) * RQ_BLOCK, 0, RQ_BLOCK * sizeof(float));
    return device->kernels->narrow(halves, memcpy(padded, head, size * sizeof(float)), blocks);
}

/* A key is a row of its panels, and a value a column. */
static void store(const rq_device *device, const rq_head_cache *cache, size_t position,
                  const float *head, size_t dim, bool is_key) {
    const rq_panels *panels = &cache->panels;
    if (panels->kind == RQ_PANEL_BYTES) {
        int8_t codes[RQ_MAX_HEAD_DIM];
        cache->scales[position] = rq_round_head(codes, head, dim);
        for (size_t i = 0; i < dim; i++)
            *rq_panels_byte(panels, is_key ? position : i, is_key ? i : position) = codes[i];
        return;
    }
    uint16_t halves[RQ_MAX_HEAD_DIM];
    cache->scales[position] = narrow(device, halves, head, dim);
    for (size_t i = 0; i < dim; i++)
        *rq_panels_half(panels, is_key ? position : i, is_key ? i : position) = halves[i];
}

/* The batch's tokens are numbered through the shared heads. */
static void remember(void *context, size_t index) {
    const rq_device *device = ((const rq_cpu_block *)context)->device;
    const rq_attention *attention = ((const rq_cpu_block *)context)->weights;
    const rq_architecture *a = device->architecture;
    const size_t kv_head = index / device->batch->count, token = index % device->batch->count;
    const size_t dim = attention->kv.dim, at = (token * attention->kv.count + kv_head) * dim;
    const size_t position = device->sites[token].position;
    const rq_cache *cache = device->sites[token].cache;
    const rq_head_cache keys = cache_of(cache->keys[attention->layer], kv_head);
    const rq_head_cache values = cache_of(cache->values[attention->layer], kv_head);
    rq_finish_key(a, attention, turns_of(device, attention, token), kv_head, device->keys + at,
                  device->values + at, device->carried + token * a->carried);
    store(device, &keys, position, device->keys + at, dim, true);
    store(device, &values, position, device->values + at, dim, false);
}

static void norm_whole(void *context, size_t token) {
    const rq_device *device = ((const rq_cpu_block *)context)->device;
    const rq_attention *attention = ((const rq_cpu_block *)context)->weights;
    const size_t at = token * attention->kv.dim;
    rq_norm_whole(device->architecture, attention,
                  device->queries + at * device->architecture->heads,
                  device->keys + at * attention->kv.count);
}

static void project_heads(rq_device *device, const rq_attention *attention) {
    const rq_cpu_target targets[] = {{attention->query, .outputs = device->queries},
                                     {attention->key, .outputs = device->keys},
                                     {attention->value, .outputs = device->values}};
    const size_t count = attention->value.weight ? 3 : attention->key.weight ? 2 : 1;
    rq_cpu_apply(device, targets, count, rq_cpu_batch_of(device, device->normed));
    if (device->architecture->whole_norms)
        rq_parallel_each(device->batch->count, norm_whole, &(rq_cpu_block){device, attention});
}

void rq_cpu_project(rq_device *device, const rq_attention *attention) {
    if (!rq_cpu_begin_block(device, &attention->norm, rq_attention_readers(attention)))
        return;
    if (!device->architecture->latent.rank)
        project_heads(device, attention);
    else if (!rq_cpu_enter_latent(device, attention))
        return;
    if (rq_fills_cache(attention))
        rq_parallel_each(attention->kv.count * device->batch->count, remember,
                         &(rq_cpu_block){device, attention});
}

/* The queries that share a head are numbered token by token through the batch, and a tile is a run
 * of them within one sequence. */
struct tile {
    const rq_device *device;
    const rq_attention *attention;
    size_t kv_head, first, count;
};

static size_t sharing_of(const struct tile *tile) {
    return tile->device->architecture->heads / tile->attention->kv.count;
}

static size_t token_of(const struct tile *tile, size_t i) {
    return (tile->first + i) / sharing_of(tile);
}

static size_t head_of(const struct tile *tile, size_t i) {
    return tile->kv_head * sharing_of(tile) + (tile->first + i) % sharing_of(tile);
}

static float *query_of(const struct tile *tile, size_t i) {
    const rq_architecture *a = tile->device->architecture;
    return tile->device->queries + (token_of(tile, i) * a->heads + head_of(tile, i)) *
                                       rq_query_stride(a, tile->attention->kv.dim);
}

static void gather_queries(const struct tile *tile, float *vectors, size_t width) {
    const rq_architecture *a = tile->device->architecture;
    const rq_attention *attention = tile->attention;
    const float scale = a->attention_scale;
    for (size_t i = 0; i < tile->count; i++) {
        float *query = query_of(tile, i);
        rq_finish_query(a, attention, turns_of(tile->device, attention, token_of(tile, i)), query);
        for (size_t k = 0; k < width; k++)
            vectors[i * width + k] = k < attention->kv.dim ? query[k] * scale : 0;
    }
}

static void scatter_results(const struct tile *tile, const float *vectors, size_t width,
                            const float *totals) {
    const size_t dim = tile->attention->kv.dim;
    for (size_t i = 0; i < tile->count; i++) {
        float *mixed = rq_inputs_from(tile->device->mixed, token_of(tile, i), 1).values +
                       head_of(tile, i) * dim;
        for (size_t k = 0; k < dim; k++)
            mixed[k] = vectors[i * width + k] / totals[i];
        const float *gates = query_of(tile, i) + dim;
        for (size_t k = 0; tile->device->architecture->gated_attention && k < dim; k++)
            mixed[k] *= rq_sigmoid(gates[k]);
    }
}

static float sunk(const struct tile *tile, size_t i, const float *scores, size_t count) {
    float largest = -INFINITY;
    if (!tile->attention->sinks)
        return 0;
#pragma omp simd reduction(max : largest)
    for (size_t k = 0; k < count; k++)
        largest = scores[k] > largest ? scores[k] : largest;
    return rq_sunk(tile->attention, head_of(tile, i), largest);
}

/* Blocks of positions that lie wholly before the first query's window are never read. */
static void attend_tile(const struct tile *tile) {
    const rq_device *device = tile->device;
    const rq_architecture *a = device->architecture;
    const rq_cpu_kernels *kernels = device->kernels;
    const size_t count = tile->count, window = tile->attention->window,
                 layer = tile->attention->layer;
    const rq_token_site site = device->sites[token_of(tile, 0)];
    const size_t skipped = rq_first_visible(window, site.position) / RQ_BLOCK;
    const size_t start = skipped * RQ_BLOCK,
                 end = device->sites[token_of(tile, count - 1)].position + 1;
    const size_t blocks = rq_ceil_div(end - start, RQ_BLOCK),
                 width = rq_round_up(tile->attention->kv.dim, RQ_BLOCK);
    const rq_head_cache keys = cache_of(site.cache->keys[layer], tile->kv_head);
    rq_head_cache values = cache_of(site.cache->values[layer], tile->kv_head);
    values.panels.data += skipped * rq_panel_layouts[keys.panels.kind].block_bytes;
    values.panels.blocks = blocks;
    rq_product *product = kernels->products[keys.panels.kind];

    _Alignas(64) float vectors[RQ_QUERY_TILE * RQ_MAX_HEAD_DIM];
    gather_queries(tile, vectors, width);

    /* An odd stride keeps the rows out of one another's cache sets. */
    const size_t stride = blocks | 1, span = stride * RQ_BLOCK;
    float *scores =
        device->scores + rq_thread_index() * RQ_QUERY_TILE * (keys.panels.count | 1) * RQ_BLOCK;
    for (size_t block = 0; block < blocks; block++)
        product(&keys.panels, skipped + block,
                &(rq_inputs){count, keys.panels.blocks, .values = vectors},
                scores + block * RQ_PANEL, span);
    float totals[RQ_QUERY_TILE];
    for (size_t i = 0; i < count; i++) {
        const size_t position = device->sites[token_of(tile, i)].position;
        float *row = scores + i * span;
        kernels->scale(row, keys.scales + start, blocks);
        if (a->attention_cap != 0)
            kernels->cap(row, a->attention_cap, blocks);
        for (size_t k = start; k < rq_first_visible(window, position); k++)
            row[k - start] = -INFINITY;
        for (size_t k = position + 1 - start; k < span; k++)
            row[k] = -INFINITY;
        totals[i] = sunk(tile, i, row, span);
        totals[i] += kernels->exponentiate(row, blocks);
        kernels->scale(row, values.scales + start, blocks);
    }
    for (size_t panel = 0; panel < values.panels.count; panel++)
        product(&values.panels, panel, &(rq_inputs){count, stride, .values = scores},
                vectors + panel * RQ_PANEL, width);
    scatter_results(tile, vectors, width, totals);
}

struct tiling {
    const rq_device *device;
    const rq_attention *attention;
    size_t sharing, size,
        tiles; /* queries in a token and in a tile, and tiles, for each shared head */
};

static size_t tiles_of(const struct tiling *tiling, const rq_segment *segment) {
    return rq_ceil_div(segment->count * tiling->sharing, tiling->size);
}

static void attend_numbered_tile(void *context, size_t index) {
    const struct tiling *t = context;
    const rq_segment *segment = t->device->batch->segments;
    size_t number = index % t->tiles, before = 0;
    for (; number >= tiles_of(t, segment); segment++) {
        number -= tiles_of(t, segment);
        before += segment->count * t->sharing;
    }
    const size_t first = number * t->size;
    attend_tile(&(struct tile){t->device, t->attention, index / t->tiles, before + first,
                               rq_min(t->size, segment->count * t->sharing - first)});
}

void rq_cpu_attend(rq_device *device, const rq_attention *attention) {
    const rq_architecture *a = device->architecture;
    const rq_batch *batch = device->batch;
    if (device->ended)
        return;
    const rq_heads kv = attention->kv;
    const size_t sharing = a->heads / kv.count;
    device->mixed = rq_cpu_batch_with(device, device->mixed, a->heads * kv.dim);
    const size_t each = rq_ceil_div(batch->count * sharing, rq_ceil_div(device->threads, kv.count));
    struct tiling tiling = {device, attention, sharing, .size = rq_min(each, RQ_QUERY_TILE)};
    for (size_t s = 0; s < batch->segment_count; s++)
        tiling.tiles += tiles_of(&tiling, &batch->segments[s]);
    rq_parallel_each(kv.count * tiling.tiles, attend_numbered_tile, &tiling);
    rq_cpu_end_block(device, &attention->output,
                     a->latent.rank ? rq_cpu_leave_latent(device, attention) : device->mixed,
                     &attention->post_norm);
}
