#include "runtime/placement.h"

#include <inttypes.h>
#include <string.h>

#include "base/memory.h"
#include "runtime/gpu_layout.h"
#include "runtime/load.h"

static void count_buffers(rq_placement *placement, const rq_architecture *a, size_t context) {
    const rq_gpu_buffers buffers = rq_gpu_buffers_for(a, context);
    uint64_t each[sizeof buffers / sizeof(uint64_t)], total = 0;
    memcpy(each, &buffers, sizeof each);
    for (size_t i = 0; i < RQ_COUNT(each); i++)
        total += rq_gpu_footprint(each[i]);
    placement->cache = rq_gpu_footprint(buffers.cache);
    placement->state = rq_gpu_footprint(buffers.history) + rq_gpu_footprint(buffers.states);
    placement->scratch = total - placement->cache - placement->state;
}

static rq_encoding slot_encoding(const rq_slot *slot, rq_storage *storage) {
    return rq_resident_encoding(storage, rq_slot_encoding(slot));
}

static rq_gpu_matrix layout_of(const rq_slot *slot) {
    const rq_shape shape = rq_slot_shape(slot);
    return rq_gpu_matrix_for(slot_encoding(slot, rq_gpu_encoding_for), shape.dims[shape.rank - 2],
                             shape.dims[shape.rank - 1]);
}

static uint64_t slot_bytes(const rq_slot *slot) {
    const rq_shape shape = rq_slot_shape(slot);
    if (slot->vector)
        return rq_gpu_footprint(rq_gpu_vector_bytes(rq_shape_count(&shape)));
    const rq_gpu_matrix matrix = layout_of(slot);
    const size_t count = slot->stack ? shape.dims[0] : 1;
    uint64_t bytes = 0;
    for (size_t p = 0; p < RQ_GPU_MAX_PARTS; p++)
        bytes += rq_gpu_footprint(count * matrix.parts[p].rows * matrix.parts[p].pitch);
    return bytes;
}

/* A table of which a token reads one row, and that is not the head as well. */
static bool is_lone_embedding(const rq_weights *weights, const rq_slot *slot) {
    return slot->matrix == &weights->embedding.layer_table ||
           (slot->matrix == &weights->embedding.tokens && weights->head_tensor != slot->tensor);
}

static void count_weights(rq_placement *placement, const rq_weights *weights,
                          const rq_architecture *a) {
    uint64_t largest_expert = 0;
    for (size_t i = 0; i < a->layers; i++) {
        const rq_slot *slots = weights->slots + weights->layers[i].first_slot;
        for (const rq_slot *slot = slots; slot < slots + weights->layers[i].slot_count; slot++)
            if (slot->stack) {
                placement->layers[i].experts += slot_bytes(slot);
                largest_expert = rq_max(largest_expert, layout_of(slot).bytes);
            }
    }
    placement->landing = rq_gpu_footprint(3 * a->mixture.routes * largest_expert);
    for (const rq_slot *slot = weights->slots; slot < weights->slots + weights->slot_count; slot++)
        if (is_lone_embedding(weights, slot))
            placement->embedding += slot_bytes(slot);
        else if (!slot->stack)
            placement->dense += slot_bytes(slot);
}

static void choose(rq_placement *p, size_t layers) {
    uint64_t experts = 0;
    for (size_t i = 0; i < layers; i++)
        experts += p->layers[i].experts;
    p->device = p->dense + p->cache + p->state + p->scratch;
    if (p->device + experts <= p->budget || experts <= p->landing) {
        p->device += experts;
        p->landing = 0;
    } else {
        p->device += p->landing;
        for (size_t i = 0; i < layers; i++) {
            const uint64_t bytes = p->layers[i].experts;
            p->layers[i].on_host = bytes && p->device + bytes > p->budget;
            p->host_layers += p->layers[i].on_host;
            *(p->layers[i].on_host ? &p->pinned : &p->device) += bytes;
        }
    }
    p->embedding_on_host = p->embedding && p->device + p->embedding > p->budget;
    *(p->embedding_on_host ? &p->pinned : &p->device) += p->embedding;
}

static void mark_slots(const rq_placement *placement, rq_weights *weights, size_t layers) {
    for (rq_slot *slot = weights->slots; slot < weights->slots + weights->slot_count; slot++)
        slot->on_host = placement->embedding_on_host && is_lone_embedding(weights, slot);
    for (size_t i = 0; i < layers; i++) {
        rq_slot *slots = weights->slots + weights->layers[i].first_slot;
        for (rq_slot *slot = slots; slot < slots + weights->layers[i].slot_count; slot++)
            slot->on_host = slot->stack && placement->layers[i].on_host;
    }
}

bool rq_placement_make(rq_placement *placement, rq_weights *weights, const rq_architecture *a,
                       size_t context, uint64_t budget, rq_error *error) {
    if (!rq_gpu_accepts(a, context, error))
        return false;
    *placement = (rq_placement){.budget = budget};
    count_buffers(placement, a, context);
    count_weights(placement, weights, a);
    choose(placement, a->layers);
    mark_slots(placement, weights, a->layers);
    return true;
}

bool rq_placement_check(const rq_placement *p, rq_error *error) {
    if (!rq_placement_fits(p))
        return rq_fail(error,
                       "too little GPU memory: %s (%" PRIu64 " bytes) needed, %s (%" PRIu64
                       " bytes) free for it; the cache is %s of that, and a shorter --context "
                       "shrinks it",
                       rq_size_label(p->device).text, p->device, rq_size_label(p->budget).text,
                       p->budget, rq_size_label(p->cache).text);
    const uint64_t available = rq_available_memory();
    return p->pinned <= available ||
           rq_fail(error,
                   "too little host memory for what the GPU cannot hold: %s needed, %s available",
                   rq_size_label(p->pinned).text, rq_size_label(available).text);
}

static uint64_t loaded_bytes(const rq_slot *slot) {
    const rq_shape shape = rq_slot_shape(slot);
    return rq_encoded_bytes(slot_encoding(slot, rq_cpu_backend.storage), &shape);
}

uint64_t rq_host_cache_bytes(const rq_architecture *a, size_t context) {
    const rq_delta_sizes *d = &a->delta;
    return 2 * (a->int8_cache ? sizeof(int8_t) : sizeof(uint16_t)) * rq_cached_keys(a) * context +
           d->layers * d->value_heads * d->key_dim * d->value_dim * sizeof(float);
}

void rq_budget_experts(rq_weights *weights, const rq_architecture *a, size_t context,
                       uint64_t budget, const rq_observer *observer) {
    uint64_t fixed = rq_host_cache_bytes(a, context);
    uint64_t routed = 0;
    for (size_t i = 0; i < weights->slot_count; i++)
        *(weights->slots[i].stack ? &routed : &fixed) += loaded_bytes(&weights->slots[i]);
    if (!routed || fixed + routed <= budget)
        return;
    const size_t resident =
        rq_max(rq_share(a->mixture.experts, budget - rq_min(fixed, budget), routed), 1);
    for (size_t i = 0; i < weights->slot_count; i++)
        weights->slots[i].resident = resident;
    rq_warn(observer,
            "%s of memory holds %zu of each layer's %zu experts; the others are read "
            "when they are needed",
            rq_size_label(budget).text, resident, a->mixture.experts);
}
